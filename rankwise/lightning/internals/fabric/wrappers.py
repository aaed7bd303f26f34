"""What ``setup`` and its like return. Each is mixed into Fabric's own wrapper, which ``is_wrapped`` and others know."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.containers import tensors_in
from rankwise.lightning.fabric.bridge import FabricBridge
from rankwise.lightning.fabric.loaders import SplitLoader
from rankwise.lightning.fabric.models import ModelInUse
from rankwise.lightning.internals.stock_classes import derived


class FabricModule:
    """Fabric's wrapper holds the user's module itself. Forward passes and whole weights take the way of the engine."""

    _original_module: nn.Module
    _forward_methods: set[str]
    _strategy: FabricBridge
    _model: ModelInUse

    def __init__(self, model: ModelInUse, bridge: FabricBridge) -> None:
        super().__init__(model.module, bridge)  # type: ignore[call-arg]
        vars(self).update(_model=model, training=model.module.training)

    @property
    def module(self) -> nn.Module:
        return self._original_module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._converting(self._model.call, *args, **kwargs)

    def _converting(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        bridge = self._strategy
        bridge.models.note_forward(self.module)
        args, kwargs = bridge.precision.convert_input((args, kwargs))
        with bridge.precision.forward_context():  # a model that no engine holds gets it from nowhere else
            output = function(*args, **kwargs)
        output = bridge.precision.convert_output(output)
        if bridge.core.scaler is not None:
            for tensor in tensors_in(output):
                if tensor.requires_grad and not tensor.is_leaf:
                    tensor.register_hook(bridge.models.refuse_unscaled_backward)
        return output

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_forward_methods", ()):
            return partial(self._converting, getattr(self._model.handle, name))
        return super().__getattr__(name)  # type: ignore[misc]

    @property
    def _keeper(self) -> nn.Module:
        """A script that has split its model itself expects the parts."""
        return self._model.handle if self._strategy.models.parallelize is None else self.module

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        if destination is None and not (prefix or keep_vars):
            return self._keeper.state_dict()
        return self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, **kwargs: bool) -> Any:
        return self._keeper.load_state_dict(state_dict, strict=strict, **kwargs)

    def __deepcopy__(self, memo: dict[int, object]) -> FabricModule:
        """With whole weights that no engine holds, as for a moving average."""
        module = copy.deepcopy(self._model.handle, memo)
        return type(self)(ModelInUse(module, module), self._strategy)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return operator.getitem, ([self.module], 0)


class FabricOptimizer:
    optimizer: Optimizer
    _strategy: FabricBridge
    keeps: ModelInUse | None = None
    """A model is released once nothing holds it, and a loop may keep only its optimizer."""

    def zero_grad(self, *args: bool, **kwargs: bool) -> None:
        if not self._strategy.models.is_within_a_step:
            self.optimizer.zero_grad(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._strategy.checkpoints.state_of(self.optimizer).load_optimizer_state(self.optimizer, state_dict)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return operator.getitem, ([self.optimizer], 0)


class FabricDataLoader:
    def __init__(self, split: SplitLoader, device: torch.device | None) -> None:
        super().__init__(split.shown, device)  # type: ignore[call-arg]
        self._split = split

    def __len__(self) -> int:
        return len(self._split)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._split)


def wrap_module(bridge: FabricBridge, model: ModelInUse) -> nn.Module:
    namespace = bridge.namespace
    wrapper: nn.Module = derived(FabricModule, namespace.fabric("wrappers")._FabricModule)(model, bridge)
    namespace.fabric("utilities.device_dtype_mixin")._update_properties(wrapper, device=bridge.root_device)
    return wrapper


def wrap_optimizer(bridge: FabricBridge, optimizer: Optimizer, callbacks: list[object]) -> FabricOptimizer:
    kind = derived(FabricOptimizer, bridge.namespace.fabric("wrappers")._FabricOptimizer)
    wrapper: FabricOptimizer = kind(optimizer, bridge, callbacks)
    return wrapper
