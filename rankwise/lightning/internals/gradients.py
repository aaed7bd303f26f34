"""Whole gradients in ``on_before_optimizer_step``, where the engine holds only a part on each rank."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rankwise.checkpoints.state import TrainingState

if TYPE_CHECKING:
    from rankwise.lightning.bridge import Bridge

_HOOK = "on_before_optimizer_step"


def exposed(bridge: Bridge, optimizer: Optimizer) -> AbstractContextManager[None]:
    """Inside, each ``parameter.grad`` is what one process would see, and changes to it reach the step."""
    if bridge.core.needs.partitions_state and _has_reader(bridge):
        return _whole_gradients(bridge.core.state, optimizer)
    return nullcontext()


def _has_reader(bridge: Bridge) -> bool:
    is_overridden = bridge.namespace.module("utilities.model_helpers").is_overridden
    module = bridge.lightning_module
    return any(is_overridden(_HOOK, owner) for owner in (module, *module.trainer.callbacks))


@contextmanager
def _whole_gradients(state: TrainingState, optimizer: Optimizer) -> Iterator[None]:
    parameters = [parameter for group in state.groups(optimizer) for parameter in group["params"]]
    wholes = [(parameter, state.read_gradient(parameter)) for parameter in parameters if parameter.requires_grad]
    shown: list[tuple[Tensor, Tensor, Any]] = [
        (parameter, whole, parameter.grad) for parameter, whole in wholes if whole is not None
    ]
    for parameter, whole, _ in shown:
        _set_gradient(parameter, whole)
    yield
    for parameter, whole, own in shown:
        edited = torch.zeros_like(whole) if parameter.grad is None else parameter.grad
        _set_gradient(parameter, own)
        state.write_gradient(parameter, edited)


def _set_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    """Assign, also where the parameter is a shard or a stub, whose shape and dtype torch would insist on."""
    if gradient is None or _kind(gradient) == _kind(parameter):
        parameter.grad = gradient
        return
    holder = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
    parameter.grad = holder
    holder.data = gradient.to(parameter.device)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
