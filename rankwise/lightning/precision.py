"""``trainer.precision_plugin``."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.optimization.optimizers import unwrap_optimizer
from rankwise.lightning.internals.stock_classes import derived
from rankwise.lightning.internals.stock_types import LightningModule
from rankwise.strategies import Strategy
from rankwise.strategies.gradients import parameters_of

# Where stock Lightning keeps its GradScaler's state, so that either can resume the other's checkpoints.
LOSS_SCALE_KEY = "MixedPrecision"


class SharedPrecision:
    """What the plugins of a Trainer and of a Fabric answer alike."""

    _core: Strategy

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

    def state_dict(self) -> dict[str, Any]:
        return {} if self._core.scaler is None else dict(self._core.scaler.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict and self._core.scaler is not None:
            self._core.scaler.load_state_dict(state_dict)


class PrecisionBridge(SharedPrecision):
    """Answers Lightning's questions about precision from the strategy, which owns it."""

    def __init__(self, core: Strategy, namespace: Namespace, given: object) -> None:
        vars(self).update(vars(given) if given is not None else {})  # for the attributes of a subclass
        self._core = core
        self._namespace = namespace

    @property
    def device(self) -> str:
        return self._core.device.type

    @property
    def _desired_input_dtype(self) -> torch.dtype:
        return self._core.precision.compute_dtype

    @property
    def precision(self) -> str:
        return self._core.precision.name

    def convert_input(self, data: object) -> Any:
        return self._core.precision.convert_input(data)

    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:
        """Only the hooks: ``backward`` scales the loss."""
        self._namespace.module("plugins").Precision.pre_backward(self, tensor, module)
        return tensor

    def backward(
        self, tensor: Tensor, model: LightningModule, optimizer: object, *args: object, **kwargs: object
    ) -> None:
        self._core.stepper.backward(tensor, lambda loss: model.backward(loss, *args, **kwargs))

    def optimizer_step(
        self, optimizer: Optimizer, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        return model.trainer.strategy.optimizer_step(optimizer, closure, model, **kwargs)

    autocast_context_manager = SharedPrecision.forward_context
    train_step_context = val_step_context = test_step_context = predict_step_context = autocast_context_manager

    def main_params(self, optimizer: Optimizer) -> Iterator[Tensor]:
        return iter(parameters_of(optimizer))

    def clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: str = "norm"
    ) -> None:
        if clip_val > 0:
            clip = self.clip_grad_by_value if gradient_clip_algorithm == "value" else self.clip_grad_by_norm
            clip(optimizer, clip_val)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self._core.stepper.clip(unwrap_optimizer(self._namespace, optimizer), norm=clip_val)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self._core.stepper.clip(unwrap_optimizer(self._namespace, optimizer), value=clip_val)

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        self._core.stepper.finish(unwrap_optimizer(self._namespace, optimizer))

    def teardown(self) -> None:
        """The strategy has undone what it set up."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._core.scaler is not None:
            checkpoint[LOSS_SCALE_KEY] = self.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.load_state_dict(checkpoint.get(LOSS_SCALE_KEY) or checkpoint.get("native_amp_scaling_state", {}))


def precision_plugin_for(core: Strategy, namespace: Namespace, given: object) -> PrecisionBridge:
    """An instance of the class that was given or that Lightning would choose: callbacks read the dtype off that."""
    given = getattr(core.precision, "plugin", given)
    is_stock = isinstance(given, namespace.module("plugins").Precision)
    stock = type(given) if is_stock else lightnings_choice(core, namespace)
    # Lightning's plugins take no virtual subclasses. It files their state under the class's name.
    kind: type[PrecisionBridge] = derived(PrecisionBridge, stock, name=stock.__name__)
    return kind(core, namespace, given if is_stock else None)


def lightnings_choice(core: Strategy, namespace: Namespace) -> type:
    """The class of the plugin that Lightning would use for this precision."""
    plugins, policy = namespace.module("plugins"), core.precision
    halves = dict.fromkeys((torch.float16, torch.bfloat16), plugins.HalfPrecision)
    by_dtype: dict[torch.dtype | None, type] = {torch.float64: plugins.DoublePrecision, **halves}
    stock: type = plugins.MixedPrecision if policy.autocast else by_dtype.get(policy.dtype, plugins.Precision)
    return stock
