"""The distributed layer for PyTorch Lightning and plain PyTorch loops."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rankwise.errors import CheckpointError, ConfigurationError, RankFailedError, RankwiseError
from rankwise.rank_zero import (
    rank_zero_debug,
    rank_zero_deprecation,
    rank_zero_info,
    rank_zero_only,
    rank_zero_warn,
)
from rankwise.registry import (
    register_accelerator,
    register_cluster,
    register_launcher,
    register_precision,
    register_strategy,
)

if TYPE_CHECKING:
    from rankwise.accelerators import Accelerator
    from rankwise.clusters import Cluster
    from rankwise.collectives.rank_order import rank_zero_first
    from rankwise.connector import connect
    from rankwise.estimation import estimate
    from rankwise.health.preemption import Preempted
    from rankwise.launchers import Launcher
    from rankwise.lightning.fabric.fabric import Fabric
    from rankwise.lightning.monitor import TimingsMonitor
    from rankwise.lightning.trainer import Trainer
    from rankwise.plan import Plan
    from rankwise.precision import Precision
    from rankwise.strategies import Strategy

__version__ = "0.1.0"

__all__ = [
    "Accelerator",
    "CheckpointError",
    "Cluster",
    "ConfigurationError",
    "Fabric",
    "Launcher",
    "Plan",
    "Precision",
    "Preempted",
    "RankFailedError",
    "RankwiseError",
    "Strategy",
    "TimingsMonitor",
    "Trainer",
    "connect",
    "estimate",
    "rank_zero_debug",
    "rank_zero_deprecation",
    "rank_zero_first",
    "rank_zero_info",
    "rank_zero_only",
    "rank_zero_warn",
    "register_accelerator",
    "register_cluster",
    "register_launcher",
    "register_precision",
    "register_strategy",
]

# Imported on first use: torch and Lightning take seconds to load.
_HOMES = {
    "Accelerator": "accelerators",
    "Cluster": "clusters",
    "Fabric": "lightning.fabric.fabric",
    "Launcher": "launchers",
    "Plan": "plan",
    "Precision": "precision",
    "Preempted": "health.preemption",
    "Strategy": "strategies",
    "TimingsMonitor": "lightning.monitor",
    "Trainer": "lightning.trainer",
    "connect": "connector",
    "estimate": "estimation",
    "rank_zero_first": "collectives.rank_order",
}
_SUBPACKAGES = (
    "accelerators",
    "checkpoints",
    "clusters",
    "lightning",
    "pytorch_lightning",
    "ray",
    "spark",
    "strategies",
    "testing",
)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"rankwise.{_HOMES[name]}"), name)
    if name in _SUBPACKAGES:
        return import_module(f"rankwise.{name}")
    raise AttributeError(f"module 'rankwise' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBPACKAGES})
