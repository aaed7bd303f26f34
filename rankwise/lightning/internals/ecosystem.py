"""Lightning's callbacks and tools under our strategies."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rankwise.lightning.internals.patches import Patches

if TYPE_CHECKING:
    from rankwise.lightning.bridge import Bridge


def install(trainer: Any, bridge: Bridge, patches: Patches) -> None:
    pass


def check(trainer: Any, bridge: Bridge) -> None:
    pass


def tuning_results(trainer: Any) -> dict[str, Any]:
    return {}


def apply_tuning_results(trainer: Any, results: dict[str, Any]) -> None:
    pass


def is_tuning(trainer: Any) -> bool:
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
