"""One of Lightning's two copies: ``lightning.pytorch`` or ``pytorch_lightning``."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, ClassVar, TypeVar

from rankwise.errors import ConfigurationError
from rankwise.lightning.import_hook import when_imported
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import StockConnector
from rankwise.rank_zero import current_rank

N = TypeVar("N", bound="Namespace")
_FABRICS = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_OUR_TRAINERS = {"lightning.pytorch": "rankwise", "pytorch_lightning": "rankwise.pytorch_lightning"}
_ACCELERATORS = {"cuda": "CUDAAccelerator", "mps": "MPSAccelerator", "tpu": "XLAAccelerator", "xla": "XLAAccelerator"}
_import = cache(import_module)


@dataclass(frozen=True)
class Namespace:
    name: str
    serves: ClassVar[str] = "Trainer"
    ours: ClassVar[dict[str, str]] = _OUR_TRAINERS
    """For each copy, the package that has our class for it."""

    @classmethod
    def homes(cls: type[N], kind: type) -> list[N]:
        """The copies that define this class or its bases, nearest first."""
        return [each for base in kind.__mro__ for each in map(cls, cls.ours) if each.defines(base)]

    @classmethod
    def of(cls: type[N], kind: type) -> N:
        return cls.homes(kind)[0]

    @property
    def _fabric_name(self) -> str:
        return _FABRICS.get(self.name, self.name)

    def defines(self, kind: object) -> bool:
        """For a class or a function."""
        return str(kind.__module__).startswith((f"{self.name}.", f"{self._fabric_name}."))

    def refuse_other(self, value: object) -> None:
        """Raise for an object of the other namespace, which this one would not recognise."""
        kind = type(getattr(value, "__dict__", {}).get("_modules", {}).get("_orig_mod", value))  # torch.compile's
        if (homes := self.homes(kind)) and self not in homes:
            raise ConfigurationError(
                f"{kind.__name__} comes from {homes[0].name}, but this {self.serves} is built on {self.name}, and the "
                f"two do not mix. Use `from {self.ours[homes[0].name]} import {self.serves}`, or import everything "
                f"from {self.name}."
            )

    def module(self, path: str) -> Any:
        return _import(f"{self.name}.{path}")

    def fabric(self, path: str) -> Any:
        return _import(f"{self._fabric_name}.{path}")

    @property
    def version(self) -> str:
        return str(_import(self.name).__version__)

    @property
    def tuner_exit(self) -> type[BaseException]:
        exception: type[BaseException] = self.module("utilities.exceptions")._TunerExitException
        return exception

    def accelerator(self, name: str) -> Any:
        """Lightning's object for ``trainer.accelerator``. It only reports: the device is ours to set up."""
        return getattr(self.module("accelerators"), _ACCELERATORS.get(name, "CPUAccelerator"))()

    def share_rank(self, rank: int, *, joined: bool) -> None:
        """Tell Lightning's ``rank_zero_only`` our rank: it knows neither MPI's variables nor Horovod's."""
        self.module("utilities").rank_zero_only.rank = _CallersRank(rank) if joined else rank  # Lightning's own global

    def replace_connector(self, patches: Patches, factory: Callable[..., Any]) -> None:
        """Have Trainers call ``factory`` for their connector, without importing this namespace for it."""
        patches.enter_context(
            when_imported(
                f"{self.name}.trainer.trainer", lambda module: patches.set(module, "_AcceleratorConnector", factory)
            )
        )

    def stock_connector(self, **flags: Any) -> StockConnector:
        stock: type[StockConnector] = self.module("trainer.connectors.accelerator_connector")._AcceleratorConnector
        return stock(**flags)

    def set_torch_flags(self, *, deterministic: object, benchmark: bool | None) -> None:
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


NAMESPACES = tuple(map(Namespace, _FABRICS))
