"""Whole gradients in the hooks between backward and the step, where the engine holds only a part on each rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import TYPE_CHECKING

from torch.optim import Optimizer

if TYPE_CHECKING:
    from rankwise.lightning.bridge import Bridge


def exposed(bridge: Bridge, optimizers: Sequence[Optimizer], hook: str) -> AbstractContextManager[None]:
    """Inside, each ``parameter.grad`` is what one process would see, and changes to it reach the step."""
    if bridge.core.needs.partitions_state and _has_reader(bridge, hook):
        return _whole_gradients(bridge, optimizers)
    return nullcontext()


def gather_ahead_of(bridge: Bridge, hook: str) -> None:
    """So that the hook may read gradients on one rank alone."""
    state = bridge.core.state
    if state.gathers_gradients_on_read and _has_reader(bridge, hook):
        for parameter in state.module.parameters():
            state.read_gradient(parameter)


def _has_reader(bridge: Bridge, hook: str) -> bool:
    is_overridden = bridge.namespace.module("utilities.model_helpers").is_overridden
    module = bridge.lightning_module
    return any(hasattr(owner, hook) and is_overridden(hook, owner) for owner in (module, *module.trainer.callbacks))


@contextmanager
def _whole_gradients(bridge: Bridge, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    state = bridge.core.state
    held = {each: [parameter for group in state.groups(each) for parameter in group["params"]] for each in optimizers}
    replaced = []
    for parameter in dict.fromkeys(chain(*held.values())):
        whole = state.read_gradient(parameter) if parameter.requires_grad else None
        if whole is not None and whole is not parameter.grad:
            replaced.append((parameter, parameter.grad))
            parameter.grad = whole.to(parameter.device, parameter.dtype)
    bridge.precision_plugin.with_whole_gradients = held
    try:
        yield
    finally:
        bridge.precision_plugin.with_whole_gradients = {}
    for parameter, own in replaced:
        edited, parameter.grad = parameter.grad, own
        state.write_gradient(parameter, edited)
