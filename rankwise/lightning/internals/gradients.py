"""Whole gradients in the hooks before a step, where the engine holds only a part on each rank."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch.optim import Optimizer

if TYPE_CHECKING:
    from rankwise.lightning.bridge import Bridge


def exposed(bridge: Bridge, optimizer: Optimizer, hook: str) -> AbstractContextManager[None]:
    """Inside, each ``parameter.grad`` is what one process would see, and changes to it reach the step."""
    if bridge.core.needs.partitions_state and _has_reader(bridge, hook):
        return _whole_gradients(bridge, optimizer)
    return nullcontext()


def _has_reader(bridge: Bridge, hook: str) -> bool:
    is_overridden = bridge.namespace.module("utilities.model_helpers").is_overridden
    module = bridge.lightning_module
    return any(hasattr(owner, hook) and is_overridden(hook, owner) for owner in (module, *module.trainer.callbacks))


@contextmanager
def _whole_gradients(bridge: Bridge, optimizer: Optimizer) -> Iterator[None]:
    state = bridge.core.state
    parameters = [parameter for group in state.groups(optimizer) for parameter in group["params"]]
    replaced = []
    for parameter in parameters:
        whole = state.read_gradient(parameter) if parameter.requires_grad else None
        if whole is not None and whole is not parameter.grad:
            replaced.append((parameter, parameter.grad, whole))
            parameter.grad = whole.to(parameter.device, parameter.dtype)
    bridge.precision_plugin.with_whole_gradients = parameters
    try:
        yield
    finally:
        bridge.precision_plugin.with_whole_gradients = None
    for parameter, own, whole in replaced:
        edited, parameter.grad = parameter.grad, own
        state.write_gradient(parameter, torch.zeros_like(whole) if edited is None else edited)
