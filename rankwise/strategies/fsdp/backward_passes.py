"""Backward passes besides the step's one: ``autograd.grad``, and those that reentrant checkpointing starts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rankwise.strategies.fsdp import compat
from rankwise.strategies.fsdp.root import Passes
from rankwise.strategies.redirect import intercept


class BackwardPasses:
    """FSDP takes ``autograd.grad(create_graph=True)`` for the step's backward, and frees what the new graph needs.

    So from such a pass on, this keeps units from freeing and reducing until it is told that the step's own has ended.
    """

    def __init__(self, passes: Passes) -> None:
        self.is_holding = False
        self._passes = passes
        for group, state in passes.states.items():
            intercept(group, "post_backward", partial(self._after_backward, group, state))
            intercept(group, "reshard", self._unless_holding)

    def _after_backward(
        self, group: compat.FSDPParamGroup, state: compat.FSDPState, stock: Callable[..., None], *args: Any
    ) -> None:
        self.is_holding |= torch.is_grad_enabled()  # in backward, that means create_graph
        if self.is_holding:
            return
        if self._passes.is_open and group not in self._passes.units:  # the forward pass goes on, and needs the root
            group._training_state = type(group._training_state).IDLE
            return
        stock(*args)
        # Or FSDP would not hook the unit's next recomputation, and would never reduce the gradients of that.
        state._training_state = type(state._training_state).IDLE

    def _unless_holding(self, stock: Callable[..., None], *args: Any) -> None:
        if not self.is_holding:
            stock(*args)
