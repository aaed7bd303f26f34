"""How model, gradients and optimizer are spread over the ranks. One engine a module."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rankwise.strategies.compat import BORROWED

BORROWED.require()  # before the imports that would fail without saying why

from rankwise.strategies.base import Strategy  # noqa: E402
from rankwise.strategies.needs import Needs, Package, Workload  # noqa: E402

if TYPE_CHECKING:
    from rankwise.strategies.ddp import DDP
    from rankwise.strategies.ddp2 import DDP2, DP
    from rankwise.strategies.deepspeed import DeepSpeed
    from rankwise.strategies.fairscale import FairScale
    from rankwise.strategies.fsdp import FSDP, ModelParallel
    from rankwise.strategies.horovod import Horovod
    from rankwise.strategies.mesh import MeshStrategy
    from rankwise.strategies.single_device import SingleDevice
    from rankwise.strategies.xla import XLA, SingleXLA

__all__ = [
    "DDP",
    "DDP2",
    "DP",
    "FSDP",
    "XLA",
    "DeepSpeed",
    "FairScale",
    "Horovod",
    "MeshStrategy",
    "ModelParallel",
    "Needs",
    "Package",
    "SingleDevice",
    "SingleXLA",
    "Strategy",
    "Workload",
]

_HOMES = {
    "DDP": "ddp",
    "DDP2": "ddp2",
    "DP": "ddp2",
    "DeepSpeed": "deepspeed",
    "FSDP": "fsdp",
    "FairScale": "fairscale",
    "Horovod": "horovod",
    "MeshStrategy": "mesh",
    "ModelParallel": "fsdp",
    "SingleDevice": "single_device",
    "SingleXLA": "xla",
    "XLA": "xla",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"rankwise.strategies.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'rankwise.strategies' has no attribute {name!r}")
