"""``trainer.strategy.cluster_environment``."""

from typing import Any

from rankwise.errors import ConfigurationError
from rankwise.strategies import Strategy


class ClusterView:
    """What ``trainer.strategy.cluster_environment`` answers."""

    def __init__(self, core: Strategy) -> None:
        self._core = core
        self.given: Any = None

    def __getattr__(self, name: str) -> Any:
        """The rest is up to the environment that the user passed."""
        given = None if name.startswith("__") else vars(self).get("given")
        if given is None:
            raise AttributeError(f"This cluster environment has no attribute {name!r}.")
        return getattr(given, name)

    @property
    def creates_processes_externally(self) -> bool:
        return self._core.plan.layout.external

    @property
    def main_address(self) -> str:
        return self._core.plan.layout.address

    @property
    def main_port(self) -> int | None:
        return self._core.plan.layout.port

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
        _require_unchanged("world size", size, self.world_size())

    def set_global_rank(self, rank: int) -> None:
        _require_unchanged("global rank", rank, self.global_rank())


def _require_unchanged(name: str, wanted: int, planned: int) -> None:
    if wanted != planned:
        raise ConfigurationError(
            f"The {name} cannot be set to {wanted}: the plan has fixed it at {planned}. "
            "Pass devices= and num_nodes=, or a cluster environment of your own in plugins=."
        )
