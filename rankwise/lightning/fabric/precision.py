"""``fabric.strategy.precision``."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.lightning.fabric.models import FabricModels
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.stock_classes import derived
from rankwise.lightning.precision import SharedPrecision, lightnings_choice
from rankwise.lightning.translation.precisions import PluginPrecision
from rankwise.strategies import Strategy


class FabricPrecision(SharedPrecision):
    """Mixed into the plugin that Fabric would have chosen, which goes on converting a model's inputs and outputs."""

    def __init__(self, core: Strategy, models: FabricModels) -> None:
        self._core, self._models = core, models
        self.precision, self.device = core.precision.name, core.device.type
        self._desired_input_dtype = core.precision.compute_dtype

    def backward(self, tensor: Tensor, model: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        self._models.backward(tensor, *args, **kwargs)

    def optimizer_step(self, optimizer: Optimizer, **kwargs: Any) -> Any:
        return self._models.step(optimizer, **kwargs)

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        if not self._core.is_accumulating:
            with self._models.using(optimizer) as own:
                self._core.stepper.finish(own)


def precision_for(core: Strategy, models: FabricModels, namespace: Namespace) -> Any:
    if isinstance(core.precision, PluginPrecision):
        return core.precision.plugin
    return derived(FabricPrecision, lightnings_choice(core, namespace))(core, models)
