"""Lightning's precision plugins as dtype policies."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from rankwise.errors import ConfigurationError
from rankwise.lightning.internals import stock_types
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.translation.choices import shown
from rankwise.precision import Precision
from rankwise.registry import PRECISIONS
from rankwise.strategies import Strategy

_STOCK = ("MixedPrecision", "HalfPrecision", "DoublePrecision", "DeepSpeedPrecision", "FSDPPrecision", "XLAPrecision")
_TRANSFORMER_ENGINE = {"transformer-engine": torch.bfloat16, "transformer-engine-float16": torch.float16}
_DELEGATED = {
    "autocast_context_manager",
    "convert_input",
    "convert_module",
    "convert_output",  # which no Trainer calls
    "forward_context",
    "module_init_context",
    "tensor_init_context",
}


class PluginPrecision(Precision):
    """Leaves conversions and contexts to a Lightning plugin that has its own."""

    def __init__(self, plugin: stock_types.Precision, **policy: Any) -> None:
        super().__init__(str(plugin.precision), **policy)
        self.plugin = plugin

    def building(self) -> AbstractContextManager[Any]:
        return self.plugin.module_init_context()

    def computing(self, device: torch.device) -> AbstractContextManager[Any]:
        return self.plugin.forward_context()

    def convert_module(self, module: nn.Module) -> None:
        self.plugin.convert_module(module)

    def convert_input(self, batch: object) -> Any:
        return self.plugin.convert_input(batch)


def translate_precision(namespace: Namespace, given: object) -> Any:
    """Ours for one of Lightning's plugins. Anything else is left for the connector to judge."""
    plugins = namespace.module("plugins")
    if isinstance(given, str) and given in _TRANSFORMER_ENGINE and given not in PRECISIONS:
        given = plugins.TransformerEnginePrecision(weights_dtype=_TRANSFORMER_ENGINE[given])
    if not isinstance(given, plugins.Precision):
        return given
    stock = [getattr(plugins, name) for name in (*_STOCK, "Precision")]
    base = next(kind for kind in stock if isinstance(given, kind))
    overridden = _overridden(given, base)
    if unsupported := sorted(overridden - _DELEGATED):
        raise ConfigurationError(
            f"{shown(given)} overrides {', '.join(unsupported)}, which rankwise's strategies do themselves and would "
            "never call. Move that code to the module's hooks or a rankwise.Strategy, or use Lightning's own Trainer."
        )
    name = str(given.precision)
    named = PRECISIONS.create(name) if name in PRECISIONS else Precision(name)
    policy: dict[str, Any] = {"dtype": named.dtype, "autocast": named.autocast, "scale_loss": named.scale_loss}
    policy |= _scaling(given)
    return PluginPrecision(given, **policy) if overridden else Precision(named.name, **policy)


def check_precision(given: object, core: Strategy) -> None:
    """Refuse a plugin that the chosen strategy or device would not follow."""
    if isinstance(core.precision, PluginPrecision) and core.needs.partitions_state:
        raise ConfigurationError(
            f"{shown(core.precision.plugin)} converts the model in its own way, but strategy={core.plan.strategy!r} "
            "partitions the state and sets its dtypes itself. Pass a name such as precision='bf16-mixed', or use "
            "strategy='ddp'."
        )
    device = getattr(given, "device", None)
    if device is not None and torch.device(device).type != core.device.type:
        raise ConfigurationError(
            f"{shown(given)} has device={device!r}, but the accelerator is {core.plan.accelerator!r}. "
            f"Pass device={core.device.type!r}, or precision={core.precision.name!r} in place of the plugin."
        )


def _overridden(plugin: object, base: type) -> set[str]:
    methods = [name for name in dir(base) if callable(getattr(base, name)) and not name.startswith("__")]
    return {name for name in methods if name in vars(plugin) or getattr(type(plugin), name) != getattr(base, name)}


def _scaling(plugin: object) -> dict[str, Any]:
    scaler = getattr(plugin, "scaler", None)
    if scaler is None:
        return {}
    if not (type(scaler) is ShardedGradScaler or type(scaler).__module__.endswith("amp.grad_scaler")):
        raise ConfigurationError(
            f"{shown(plugin)} has scaler={shown(scaler)}, but each engine scales the loss with its own code. "
            "Pass a torch.amp.GradScaler, whose settings are kept."
        )
    if not scaler.is_enabled():
        return {"scale_loss": False}
    state = scaler.state_dict()
    options = {name: state[name] for name in ("growth_factor", "backoff_factor", "growth_interval")}
    return {"scale_loss": True, "scaler_options": options | {"init_scale": state["scale"]}}
