"""Losses that take a tensor from inside a unit and not from its output, as a router's auxiliary loss does."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rankwise.strategies.fsdp import compat
from rankwise.strategies.redirect import intercept


class SideOutputs:
    """FSDP gathers a unit for backward when a gradient reaches the unit's output, which is too late for such a loss.

    autograd numbers its nodes as it makes them, so a node's number tells in which units it was made.
    """

    def __init__(self, states: Mapping[compat.FSDPParamGroup, compat.FSDPState]) -> None:
        self._started: dict[compat.FSDPParamGroup, int] = {}
        self._calls: list[tuple[range, Any]] = []
        for group, state in states.items():
            intercept(group, "pre_forward", partial(self._before_unit, group))
            intercept(group, "post_forward", partial(self._after_unit, group, state))

    def _before_unit(self, group: compat.FSDPParamGroup, stock: Callable[..., Any], *args: Any) -> Any:
        inputs = stock(*args)
        self._started[group] = torch._C._autograd._get_sequence_nr()
        return inputs

    def _after_unit(self, group: compat.FSDPParamGroup, state: object, stock: Callable[..., Any], *args: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1:
            self._calls.append((range(self._started[group], torch._C._autograd._get_sequence_nr()), state))
        return stock(*args)

    def hook(self, loss: Tensor) -> None:
        """Follow the graph from ``loss`` to where it enters a unit, and have that unit gathered there."""
        waiting: list[Any] = [loss.grad_fn] if self._calls and loss.grad_fn else []
        seen = set(waiting)
        while waiting:
            number = (node := waiting.pop())._sequence_nr()
            states = [state for numbers, state in reversed(self._calls) if number in numbers]
            for state in states:
                node.register_prehook(partial(_gather, state))
            for earlier, _ in () if states else node.next_functions:
                if earlier is not None and earlier not in seen and earlier.next_functions:
                    seen.add(earlier)
                    waiting.append(earlier)

    def forget(self) -> None:
        self._calls.clear()


def _gather(state: Any, _: object) -> None:
    state._pre_backward(None)
