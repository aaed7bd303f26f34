"""What 16-bit weights need beyond DeepSpeed's own blocks: a portable loss scale, and norms in float32."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from rankwise.errors import ConfigurationError
from rankwise.precision import Precision
from rankwise.precision.scaling import LossScaler, make_grad_scaler
from rankwise.strategies.deepspeed.settings import Settings

if TYPE_CHECKING:
    from deepspeed.runtime.fp16.loss_scaler import LossScalerBase

_FROM_GRAD_SCALER = {"init_scale": "initial_scale_power", "growth_interval": "loss_scale_window"}


class LossScale:
    """DeepSpeed's loss scale in ``GradScaler``'s layout. It outlives the engine, and may be loaded before it exists."""

    def __init__(self, settings: Settings) -> None:
        self._fixed = settings.get("fp16.loss_scale", 0)
        self._scale = float(self._fixed or 2 ** settings.get("fp16.initial_scale_power", 16))
        self._window = settings.get("fp16.loss_scale_window", 1000)
        self._clean_steps = 0
        self._live: LossScalerBase | None = None

    def bind(self, scaler: LossScalerBase | None) -> None:
        """Exchange values with DeepSpeed's ``scaler`` from now on, or with none."""
        state = self.state_dict()
        self._live = None if self._fixed else scaler
        self.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        if (live := self._live) is not None:
            self._scale = float(live.cur_scale)
            clean = live.cur_iter - live.last_overflow_iter - 1
            self._clean_steps = clean and min((clean - 1) % self._window + 1, self._window - 1)
        return {
            "scale": self._scale,
            "growth_factor": 2.0,
            "backoff_factor": 0.5,
            "growth_interval": self._window,
            "_growth_tracker": self._clean_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._fixed:
            return
        self._scale, self._clean_steps = float(state["scale"]), int(state["_growth_tracker"])
        if (live := self._live) is not None:
            live.cur_scale, live.last_overflow_iter = self._scale, live.cur_iter - self._clean_steps - 1


def make_scaler(settings: Settings, precision: Precision, device: torch.device) -> LossScale | LossScaler | None:
    if not precision.scale_loss:
        return None
    if settings.stage:
        return LossScale(settings)
    start = LossScale(settings).state_dict()  # stage 0 keeps float32 weights, so torch's scaler serves
    options = {"init_scale": start["scale"], "growth_interval": start["growth_interval"]} | precision.scaler_options
    return LossScaler(make_grad_scaler(device, **options))


def check_scaling(settings: Settings, precision: Precision) -> None:
    if settings.stage and precision.scaler_options:
        names = ", ".join(_FROM_GRAD_SCALER.get(name, "loss_scale") for name in precision.scaler_options)
        raise ConfigurationError(
            f"The precision has GradScaler options {precision.scaler_options}, but DeepSpeed scales the loss itself. "
            f"Drop them, and use DeepSpeed's own: {names}."
        )
    if settings.get("fp16.loss_scale") and precision.scale_loss and not settings.stage:
        raise settings.contradiction("fp16.loss_scale", "at stage 0 the loss scale is always dynamic")


def widen_norms(module: nn.Module) -> None:
    """Norm layers take any input with float32 weights, but with 16-bit ones neither float32 inputs nor statistics."""
    for layer in module.modules():
        if isinstance(layer, _NormBase | nn.LayerNorm | nn.GroupNorm):
            layer.register_forward_pre_hook(_widen)
            layer.register_forward_hook(_restore, always_call=True)


def _widen(layer: nn.Module, inputs: object) -> None:
    for name, parameter in layer._parameters.items():
        if parameter is not None:
            vars(layer)[name] = parameter.float()  # found before the parameter itself


def _restore(layer: nn.Module, inputs: object, output: object) -> None:
    for name in layer._parameters:
        vars(layer).pop(name, None)
