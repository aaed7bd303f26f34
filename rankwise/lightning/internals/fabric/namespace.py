"""One of Fabric's two copies, in the shape that the Trainer's translations expect."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from rankwise.lightning.internals.namespace import Namespace

_TRAINERS_NAMES = {
    "accelerators": {"AcceleratorRegistry": "ACCELERATOR_REGISTRY"},
    "strategies": {"StrategyRegistry": "STRATEGY_REGISTRY"},
}
_COMMAND_LINE_DEFAULTS = {
    "accelerator": "auto",
    "strategy": "auto",
    "devices": "auto",
    "num_nodes": 1,
    "precision": None,
}


class FabricNamespace(Namespace):
    """``lightning.fabric`` or ``lightning_fabric``."""

    serves = "Fabric"
    ours: ClassVar = {"lightning.fabric": "rankwise", "lightning_fabric": "rankwise.pytorch_lightning"}

    def module(self, path: str) -> Any:
        module = self.fabric(path)
        aliases = {alias: getattr(module, name) for alias, name in _TRAINERS_NAMES.get(path, {}).items()}
        return SimpleNamespace(**vars(module), **aliases) if aliases else module

    def with_command_line(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        """``flags``, and what ``fabric run`` has left in the environment."""
        read = self.fabric("connector")._Connector._argument_from_env
        merged = {name: read(name, flags[name], default) for name, default in _COMMAND_LINE_DEFAULTS.items()}
        if isinstance(merged["num_nodes"], str) and merged["num_nodes"].isdecimal():
            merged["num_nodes"] = int(merged["num_nodes"])
        return {**flags, **merged}

    def as_in_a_trainer(self, strategy: object) -> Any:
        """A copy of one of Fabric's strategy objects, with its settings where the Trainer's of that name has them."""
        stock = self.fabric("strategies")
        if not (isinstance(strategy, stock.Strategy) and self.defines(type(strategy))):
            return strategy
        if type(strategy) is stock.DataParallelStrategy:  # the Trainer has none, and these are all that it holds
            strategy = stock.DDPStrategy(
                strategy._accelerator, strategy.parallel_devices, None, strategy._checkpoint_io, strategy._precision
            )
        alike = copy.copy(strategy)
        vars(alike).update(
            dict.fromkeys(("_ddp_comm_hook", "_ddp_comm_state", "_ddp_comm_wrapper", "_model_averaging_period")),
            _precision_plugin=strategy._precision,
            kwargs=getattr(strategy, "_fsdp_kwargs", {}),
            debug=False,
        )
        return alike

    def parallelize_function(self, strategy: Any) -> Callable[[nn.Module, DeviceMesh], nn.Module]:
        function: Callable[[nn.Module, DeviceMesh], nn.Module] = strategy._parallelize_fn
        return function

    def uncompiled(self, module: nn.Module) -> tuple[nn.Module, dict[str, Any] | None]:
        """The module inside ``torch.compile``, and the arguments of that call."""
        found: tuple[nn.Module, dict[str, Any] | None] = self.fabric("wrappers")._unwrap_compiled(module)
        return found
