"""Optimizers, hooks and devices, as Lightning's own strategies handle them."""

from __future__ import annotations

import math
import warnings
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from rankwise.lightning.internals import gradients
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.patches import Patches
from rankwise.strategies import Workload

if TYPE_CHECKING:
    from rankwise.lightning.bridge import Bridge


def install(trainer: Any, bridge: Bridge, patches: Patches) -> None:
    core, module = bridge.core, bridge.lightning_module
    if not core.needs.inference_mode:
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            patches.set(loop, "inference_mode", False)
    if core.provides_optimizer and not _defines_optimizers(bridge):
        patches.set(module, "configure_optimizers", lambda: None)  # Lightning refuses to fit without the method
    if core.world_size > 1:
        bridge.namespace.fabric("utilities.seed").reset_seed()  # as Lightning's own strategies do


def workload_of(trainer: Any, module: Any) -> Workload:
    by_value = trainer.gradient_clip_algorithm == "value"
    limit = trainer.gradient_clip_val or None
    return Workload(
        training=trainer.state.fn == "fit",
        manual=not module.automatic_optimization,
        accumulation=trainer.accumulate_grad_batches,
        clip_norm=None if by_value else limit,
        clip_value=limit if by_value else None,
        batch_size=partial(_batch_size, trainer),
        total_steps=partial(_total_steps, trainer),
    )


def _batch_size(trainer: Any) -> int | None:
    if trainer.state.fn != "fit":
        return None
    source = trainer.fit_loop._data_source
    # Not through setup_data: that would start the loader before a checkpoint has restored its position.
    loader = source.dataloader() if source.is_defined() else None
    size = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None


def _total_steps(trainer: Any) -> int | None:
    steps = trainer.estimated_stepping_batches if trainer.state.fn == "fit" else -1
    return int(steps) if 0 < steps < math.inf else None


def _defines_optimizers(bridge: Bridge) -> bool:
    base = bridge.namespace.module("core").LightningModule
    module = bridge.lightning_module
    return "configure_optimizers" in vars(module) or type(module).configure_optimizers is not base.configure_optimizers


def configure_optimizers(bridge: Bridge) -> tuple[list[Optimizer], list[Any]]:
    """The module's optimizers and scheduler configs."""
    internals, module = bridge.namespace.module("core.optimizer"), bridge.lightning_module
    with warnings.catch_warnings():
        if bridge.core.provides_optimizer:
            warnings.filterwarnings("ignore", message=".*configure_optimizers. returned .None")
        optimizers, schedulers = internals._init_optimizers_and_lr_schedulers(module)
    if bridge.core.provides_optimizer and isinstance(optimizers[0], internals._MockOptimizer):
        return [], []
    bridge.namespace.fabric("utilities.optimizer")._optimizers_to_device(optimizers, bridge.root_device)
    return optimizers, schedulers


def step_schedulers(bridge: Bridge) -> list[Any]:
    """Configs for the schedulers that the strategy made."""
    config = bridge.namespace.module("utilities.types").LRSchedulerConfig
    return [config(scheduler, interval="step") for scheduler in bridge.core.schedulers]


def wrap_optimizer(bridge: Bridge, optimizer: Optimizer) -> Any:
    return bridge.namespace.module("core.optimizer").LightningOptimizer._to_lightning_optimizer(optimizer, bridge)


def unwrap_optimizer(namespace: Namespace, optimizer: Any) -> Optimizer:
    wrapped = isinstance(optimizer, namespace.module("core.optimizer").LightningOptimizer)
    unwrapped: Optimizer = optimizer.optimizer if wrapped else optimizer
    return unwrapped


def call_hooks(bridge: Bridge, name: str, *args: Any) -> None:
    call, trainer = bridge.namespace.module("trainer.call"), bridge.lightning_module.trainer
    call._call_callback_hooks(trainer, name, *args)
    call._call_lightning_module_hook(trainer, name, *args)


def after_backward(bridge: Bridge) -> None:
    gradients.gather_ahead_of(bridge, "on_after_backward")
    call_hooks(bridge, "on_after_backward")


def before_step(bridge: Bridge, optimizer: Optimizer) -> None:
    module = bridge.lightning_module
    with gradients.exposed(bridge, [optimizer], "on_before_optimizer_step"):
        call_hooks(bridge, "on_before_optimizer_step", optimizer)
    if not module.automatic_optimization:
        return
    trainer, hook = module.trainer, "configure_gradient_clipping"
    # Where the weights are sharded too, whole gradients may not fit, and torch's own clipping copes without them.
    with nullcontext() if bridge.core.needs.forward_communicates else gradients.exposed(bridge, [optimizer], hook):
        bridge.namespace.module("trainer.call")._call_lightning_module_hook(
            trainer,
            hook,
            optimizer,
            gradient_clip_val=trainer.gradient_clip_val,
            gradient_clip_algorithm=trainer.gradient_clip_algorithm,
        )


def transfer_batch(module: Any, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
    return module._apply_batch_transfer_handler(batch, device=device, dataloader_idx=dataloader_idx)


def note_placement(bridge: Bridge) -> None:
    """Make ``module.device`` true, and move torchmetrics states, where an engine placed the parameters itself."""
    mixin = bridge.namespace.fabric("utilities.device_dtype_mixin")._DeviceDtypeModuleMixin
    metric = bridge.namespace.module("core.module").Metric
    for module in bridge.lightning_module.modules():
        if isinstance(module, mixin):
            module._device = bridge.root_device
        elif (
            isinstance(module, metric)
            and module.device != bridge.root_device
            and not any(True for _ in module.parameters())
        ):
            module.to(bridge.root_device)


def move_to_cpu(bridge: Bridge) -> None:
    bridge.namespace.fabric("utilities.optimizer")._optimizers_to_device(bridge.optimizers, torch.device("cpu"))
    bridge.lightning_module.cpu()
