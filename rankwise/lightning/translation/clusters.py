"""Lightning's cluster environments as clusters."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

from rankwise.clusters import Cluster, Layout, Request, Topology
from rankwise.clusters.detection import detect_cluster
from rankwise.clusters.membership import Membership
from rankwise.clusters.slurm import job_fields
from rankwise.errors import ConfigurationError
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.stock_classes import ray_class_of
from rankwise.lightning.internals.stock_types import ClusterEnvironment
from rankwise.lightning.translation.choices import Choices, shown
from rankwise.registry import CLUSTERS

_STOCK = {"TorchElasticEnvironment": "torchelastic", "MPIEnvironment": "mpi", "XLAEnvironment": "auto"}


class EnvironmentCluster(Cluster):
    """Asks a ``ClusterEnvironment``, which unlike our clusters reads the process's own variables.

    Args:
        environment: Lightning's object.
        ranks_per_node: What its interface cannot tell, where it is known otherwise.
    """

    def __init__(self, environment: ClusterEnvironment, ranks_per_node: int | None = None) -> None:
        vars(self)["name"] = type(environment).__name__  # a class attribute on other clusters
        self.environment = environment
        self._ranks_per_node = ranks_per_node

    def detect(self, env: Mapping[str, str]) -> str | None:
        return f"{self.name} was passed"

    def layout(self, env: Mapping[str, str], request: Request) -> Layout:
        try:
            return replace(self._layout(request), **job_fields(env))  # so that a requeued SLURM job still resumes
        except (KeyError, ValueError) as error:
            cause = f"{error} is not set" if isinstance(error, KeyError) else error
            raise ConfigurationError(
                f"{self.name} cannot place this process: {cause}. Correct the job's variables, or drop the plugin."
            ) from error

    def _layout(self, request: Request) -> Layout:
        environment = self.environment
        external = bool(environment.creates_processes_externally)
        local_rank, node_rank = environment.local_rank(), environment.node_rank()
        devices, nodes = request.devices or request.available, request.num_nodes or 1
        # Lightning offers each environment the flags' numbers. Those that a scheduler fills keep their own.
        environment.set_global_rank(node_rank * devices + local_rank)
        environment.set_world_size(nodes * devices)
        rank, world_size = environment.global_rank(), environment.world_size()
        if external:
            devices = self._ranks_per_node or request.devices or max(1, world_size // nodes)
            nodes = request.num_nodes or max(1, world_size // devices)
        fits = devices * nodes == world_size and local_rank < devices and node_rank < nodes
        if not fits or request.devices not in (None, devices):
            each = f", {self._ranks_per_node} a node" if self._ranks_per_node else ""
            raise ConfigurationError(
                f"devices={request.devices or 'auto'} and num_nodes={request.num_nodes or 1}, but {self.name} reports "
                f"{world_size} ranks{each}, of which this is local rank {local_rank} on node {node_rank}. "
                "Pass the devices= and num_nodes= that the job has."
            )
        environment.validate_settings(num_devices=devices, num_nodes=nodes)
        topology = Topology(
            rank=rank,
            world_size=world_size,
            local_rank=local_rank,
            local_size=devices,
            node_rank=node_rank,
            num_nodes=nodes,
        )
        if world_size == 1:
            return Layout(topology=topology, external=external)
        address, port = environment.main_address, int(environment.main_port)
        return Layout(topology=topology, external=external, address=address, port=port)


def translate_cluster(namespace: Namespace, choices: Choices) -> None:
    """Put ours in place of Lightning's cluster environment."""
    stock, given = namespace.module("plugins.environments"), choices.get("cluster")
    if given is None and stock.LSFEnvironment.detect() and _nothing_runs_inside_lsf():
        given = _lsf_environment(stock)
    if not isinstance(given, stock.ClusterEnvironment):
        return
    if isinstance(given, stock.SLURMEnvironment):
        requeue_signal = given.requeue_signal if given.auto_requeue else None
        if requeue_signal != signal.SIGUSR1:
            choices.claim("requeue_signal", requeue_signal, f"plugins={shown(given)}")
    names = {getattr(stock, kind): name for kind, name in _STOCK.items()}
    # Scripts pass the first on their laptops too, and the second to keep SLURM out of a job that they launch.
    names[stock.SLURMEnvironment] = "auto"
    if ray_class_of(given) is not None:
        names[type(given)] = "ray"
    names[stock.LightningEnvironment] = (
        "torchelastic" if CLUSTERS.create("torchelastic").detect(os.environ) else "local"
    )
    choices.values["cluster"] = names.get(type(given)) or EnvironmentCluster(given, _ranks_per_node(stock, given))


def _nothing_runs_inside_lsf() -> bool:
    """jsrun sets MPI's variables itself, but torchrun or horovodrun within the job is the nearer launcher."""
    return Membership.read(os.environ) is None and detect_cluster(os.environ)[0].name in ("local", "mpi")


def _lsf_environment(stock: ModuleType) -> Any:
    try:
        return stock.LSFEnvironment()
    except (OSError, LookupError, ValueError) as error:
        raise ConfigurationError(
            f"This is an LSF job, but LSB_DJOB_RANKFILE={os.environ['LSB_DJOB_RANKFILE']!r} and "
            f"LSB_JOBID={os.environ['LSB_JOBID']!r} do not place this host in it ({type(error).__name__}: {error}). "
            "Start the script with jsrun, or pass cluster='local'."
        ) from error


def _ranks_per_node(stock: ModuleType, environment: object) -> int | None:
    if type(environment) is stock.KubeflowEnvironment:
        return 1
    size = os.environ.get("JSM_NAMESPACE_LOCAL_SIZE", "")
    return int(size) if isinstance(environment, stock.LSFEnvironment) and size.isdecimal() else None
