"""``trainer.strategy.cluster_environment``."""

import os
import socket
from dataclasses import replace
from typing import Any

from rankwise.clusters.base import LOOPBACK
from rankwise.clusters.membership import Membership
from rankwise.errors import ConfigurationError
from rankwise.lightning.exceptions import as_lightnings_too
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.stock_classes import CountsAsStock
from rankwise.lightning.internals.stock_types import ClusterEnvironment
from rankwise.strategies import Strategy

_STOCK = {"slurm": "SLURMEnvironment", "torchelastic": "TorchElasticEnvironment", "mpi": "MPIEnvironment"}


class ClusterView(CountsAsStock):
    """Answers from the plan, and counts as the environment that the user passed or that Lightning would detect."""

    def __init__(self, core: Strategy, namespace: Namespace, given: ClusterEnvironment | None) -> None:
        self._core = core
        self._namespace = namespace
        self.given = given

    def _behind(self) -> ClusterEnvironment:
        plan = self._core.plan
        if self.given is not None:
            return self.given
        name = "XLAEnvironment" if plan.distributed_type == "xla" else _STOCK.get(plan.cluster, "LightningEnvironment")
        # Not through its constructor, which gives hints and refusals that do not hold here.
        stock: ClusterEnvironment = object.__new__(getattr(self._namespace.module("plugins.environments"), name))
        if plan.cluster == "slurm":
            number = plan.options.requeue_signal
            vars(stock).update(auto_requeue=number is not None, requeue_signal=number)
        return stock

    def _stock_class(self) -> type:
        return type(self._behind())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_core" not in vars(self):
            raise AttributeError(name)
        return getattr(self._behind(), name)

    @property
    def creates_processes_externally(self) -> bool:
        return self._core.plan.layout.external or self._core.joined

    @property
    def main_address(self) -> str:
        return self._core.plan.layout.address

    @property
    def main_port(self) -> int | None:
        """None only in the caller of a remote launch, since the port is another machine's."""
        core, plan = self._core, self._core.plan
        if core.joined and core.world_size > 1 and (job := Membership.read(os.environ)) is not None:
            return job.layout.port
        if plan.layout.port is None and not plan.remote:  # the launch would choose one, so choose it now
            with socket.create_server((LOOPBACK, 0)) as free:
                core._plan = replace(plan, layout=replace(plan.layout, port=free.getsockname()[1]))
        return core.plan.layout.port

    def world_size(self) -> int:
        return self._core.world_size

    def global_rank(self) -> int:
        return self._core.rank

    def local_rank(self) -> int:
        return self._core.local_rank

    def node_rank(self) -> int:
        return self._core.node_rank

    @staticmethod
    def detect() -> bool:
        return True

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """The connector has checked them against the cluster."""

    def teardown(self) -> None:
        """The ranks last until their processes end."""

    def set_world_size(self, size: int) -> None:
        require_unchanged(self._namespace, "The world size", size, self.world_size(), "devices= and num_nodes=")

    def set_global_rank(self, rank: int) -> None:
        require_unchanged(self._namespace, "The global rank", rank, self.global_rank(), "an environment in plugins=")


def require_unchanged(namespace: Namespace, name: str, wanted: object, planned: object, flags: str) -> None:
    """For what Lightning lets one set afterwards, and a plan fixes when the Trainer is built."""
    if wanted != planned:
        with as_lightnings_too(namespace):
            raise ConfigurationError(
                f"{name} cannot be set to {wanted}: the plan has fixed it at {planned}. Pass {flags} when you build "
                "the Trainer or Fabric."
            )
