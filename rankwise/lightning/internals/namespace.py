"""One of Lightning's two copies: ``lightning.pytorch`` or ``pytorch_lightning``."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from rankwise.rank_zero import current_rank
from rankwise.strategies import Strategy

_FABRICS = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_ACCELERATORS = {"cuda": "CUDAAccelerator", "mps": "MPSAccelerator"}
_import = cache(import_module)


@dataclass(frozen=True)
class Namespace:
    name: str

    def module(self, path: str) -> Any:
        return _import(f"{self.name}.{path}")

    def fabric(self, path: str) -> Any:
        return _import(f"{_FABRICS[self.name]}.{path}")

    @property
    def tuner_exit(self) -> type[BaseException]:
        exception: type[BaseException] = self.module("utilities.exceptions")._TunerExitException
        return exception

    def adopt(self, bridge: type, *, single_device: bool) -> None:
        """Make ``bridge`` a virtual subclass of Lightning's strategy."""
        strategies = self.module("strategies")
        (strategies.SingleDeviceStrategy if single_device else strategies.DDPStrategy).register(bridge)

    def accelerator(self, name: str) -> Any:
        """Lightning's object for ``trainer.accelerator``. It only reports: the device is ours to set up."""
        return getattr(self.module("accelerators"), _ACCELERATORS.get(name, "CPUAccelerator"))()

    def share_rank(self, core: Strategy) -> None:
        """Tell Lightning's ``rank_zero_only`` our rank: it knows neither MPI's variables nor Horovod's."""
        if core.world_size > 1:
            self.module("utilities").rank_zero_only.rank = _CallersRank(core.rank) if core.joined else core.rank

    def set_torch_flags(self, *, deterministic: Any, benchmark: bool | None) -> None:
        connector = self.module("trainer.connectors.accelerator_connector")
        connector._set_torch_flags(deterministic=deterministic, benchmark=benchmark)

    def empty_init(self, enabled: bool) -> Any:
        return self.fabric("utilities.init")._EmptyInit(enabled=enabled)


class _CallersRank(int):
    """Compares as the calling thread's rank, since Lightning keeps one rank a process and replicas may be threads."""

    def __eq__(self, other: object) -> bool:
        return current_rank() == other

    def __ne__(self, other: object) -> bool:
        return current_rank() != other

    def __hash__(self) -> int:
        return hash(current_rank())


def installed_namespaces() -> list[Namespace]:
    return [Namespace(name) for name in _FABRICS if find_spec(name.partition(".")[0]) is not None]
