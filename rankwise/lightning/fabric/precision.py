"""``fabric.strategy.precision``."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.lightning.fabric.models import FabricModels
from rankwise.lightning.internals.fabric.namespace import derived
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.translation.precisions import PluginPrecision
from rankwise.strategies import Strategy


class FabricPrecision:
    """Mixed into the plugin that Fabric would have chosen, which goes on converting a model's inputs and outputs."""

    def __init__(self, core: Strategy, models: FabricModels) -> None:
        self._core, self._models = core, models
        self.precision, self.device = core.precision.name, core.device.type
        self._desired_input_dtype = core.precision.compute_dtype

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self._core.scaler, "scaler", None)

    def module_init_context(self) -> AbstractContextManager[object]:
        return self._core.precision.building()

    tensor_init_context = module_init_context

    def forward_context(self) -> AbstractContextManager[object]:
        return self._core.precision.computing(self._core.device)

    def convert_module(self, module: nn.Module) -> nn.Module:
        self._core.precision.convert_module(module)
        return module

    def backward(self, tensor: Tensor, model: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        self._models.backward(tensor, *args, **kwargs)

    def optimizer_step(self, optimizer: Optimizer, **kwargs: Any) -> Any:
        return self._models.step(optimizer, **kwargs)

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        if not self._core.is_accumulating:
            with self._models.using(optimizer) as own:
                self._core.stepper.finish(own)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._core.scaler is None else dict(self._core.scaler.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._core.scaler is not None and state_dict:
            self._core.scaler.load_state_dict(state_dict)


def precision_for(core: Strategy, models: FabricModels, namespace: Namespace) -> Any:
    plugins, policy = namespace.fabric("plugins"), core.precision
    if isinstance(policy, PluginPrecision):
        return policy.plugin
    halves = dict.fromkeys((torch.float16, torch.bfloat16), plugins.HalfPrecision)
    by_dtype: dict[torch.dtype | None, type] = {torch.float64: plugins.DoublePrecision, **halves}
    stock = plugins.MixedPrecision if policy.autocast else by_dtype.get(policy.dtype, plugins.Precision)
    return derived(FabricPrecision, stock)(core, models)
