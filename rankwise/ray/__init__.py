"""Training on a Ray cluster. See docs/ray.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rankwise.ray.launcher import RayLauncher

if TYPE_CHECKING:
    from rankwise.ray.callback import ReportCallback
    from rankwise.ray.data import DataConfig

__all__ = ["DataConfig", "RayLauncher", "ReportCallback"]

# Imported on first use: a plain loop needs neither Lightning nor Ray Train.
_HOMES = {"DataConfig": "data", "ReportCallback": "callback"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"rankwise.ray.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'rankwise.ray' has no attribute {name!r}")
