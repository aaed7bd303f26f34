"""Optimizers and devices, as Lightning's own strategies handle them."""

import math
import warnings
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from rankwise.containers import tensors_in
from rankwise.context import RankContext
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import LightningModule, LightningOptimizer, Trainer
from rankwise.strategies import Workload


def workload_of(trainer: Trainer, module: LightningModule, context: RankContext | None = None) -> Workload:
    """``context`` is a rank's. Before the launch, the loader is not at hand."""
    by_value = trainer.gradient_clip_algorithm == "value"
    limit = trainer.gradient_clip_val or None
    return Workload(
        training=trainer.state.fn == "fit",
        manual=not module.automatic_optimization,
        accumulation=_accumulation(trainer, context),
        clip_norm=None if by_value else limit,
        clip_value=limit if by_value else None,
        batch_size=partial(_batch_size, trainer),
        total_steps=partial(_total_steps, trainer),
    )


def _accumulation(trainer: Trainer, context: RankContext | None) -> int:
    if context is not None and (rows := context.options.global_batch_size) and (batch_size := _batch_size(trainer)):
        batch_size = min(batch_size, context.options.micro_batch_size or batch_size)
        return math.ceil(rows / (batch_size * context.data_replica[1]))
    return int(trainer.accumulate_grad_batches)


def _batch_size(trainer: Trainer) -> int | None:
    if trainer.state.fn != "fit":
        return None
    source = trainer.fit_loop._data_source
    # Not through setup_data: that would start the loader before a checkpoint has restored its position.
    loader = source.dataloader() if source.is_defined() else None
    size = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None


def _total_steps(trainer: Trainer) -> int | None:
    steps = trainer.estimated_stepping_batches if trainer.state.fn == "fit" else -1
    return int(steps) if 0 < steps < math.inf else None


def make_optional(module: LightningModule, namespace: Namespace, patches: Patches) -> None:
    """Lightning refuses to fit without ``configure_optimizers``, though the strategy's settings define an optimizer."""
    stock = namespace.module("core").LightningModule.configure_optimizers
    if "configure_optimizers" not in vars(module) and type(module).configure_optimizers is stock:
        patches.set(module, "configure_optimizers", lambda: None)


def configure_optimizers(
    namespace: Namespace, module: LightningModule, *, optional: bool
) -> tuple[list[Optimizer], list[Any]]:
    """The module's optimizers and scheduler configs."""
    internals = namespace.module("core.optimizer")
    with warnings.catch_warnings():
        if optional:
            warnings.filterwarnings("ignore", message=".*configure_optimizers. returned .None")
        optimizers, schedulers = internals._init_optimizers_and_lr_schedulers(module)
    return ([], []) if optional and isinstance(optimizers[0], internals._MockOptimizer) else (optimizers, schedulers)


def move_state(namespace: Namespace, optimizers: list[Optimizer], device: torch.device) -> None:
    """State that is still in shards stays where the engine has put it."""
    for optimizer in optimizers:
        if not any(isinstance(tensor, DTensor) for tensor in tensors_in(list(optimizer.state.values()))):
            namespace.fabric("utilities.optimizer")._optimizer_to_device(optimizer, device)


def move_to_cpu(namespace: Namespace, module: LightningModule, optimizers: list[Optimizer]) -> None:
    if any(isinstance(each, DTensor) for each in module.parameters()):
        return  # a model that has split itself stays on its mesh, as under ModelParallelStrategy
    move_state(namespace, optimizers, torch.device("cpu"))
    for parameter in module.cpu().parameters():
        if parameter.grad is not None and parameter.grad._is_view():
            parameter.grad = parameter.grad.data  # even when moved, a view keeps its base, such as DDP's bucket


def wrap_optimizer(namespace: Namespace, optimizer: Optimizer, strategy: object) -> Any:
    return namespace.module("core.optimizer").LightningOptimizer._to_lightning_optimizer(optimizer, strategy)


def unwrap_optimizer(namespace: Namespace, optimizer: Optimizer) -> Optimizer:
    wrapper: type[LightningOptimizer] = namespace.module("core.optimizer").LightningOptimizer
    return optimizer.optimizer if isinstance(optimizer, wrapper) else optimizer


def transfer_batch(module: LightningModule, batch: object, device: torch.device, dataloader_idx: int) -> Any:
    return module._apply_batch_transfer_handler(batch, device=device, dataloader_idx=dataloader_idx)


def report_device(namespace: Namespace, root: LightningModule, device: torch.device) -> None:
    """Make ``module.device`` the rank's, where an engine places the parameters itself or keeps them off the device."""
    mixin = namespace.fabric("utilities.device_dtype_mixin")._DeviceDtypeModuleMixin
    for module in root.modules():
        if isinstance(module, mixin):
            module._device = device
