"""Losses that hold a gradient, such as a gradient penalty."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch


class SecondOrder:
    """FSDP takes ``autograd.grad(create_graph=True)`` for the step's backward, and frees what the new graph needs.

    So from such a pass on, this keeps units from freeing and reducing until it is told that the step's own has ended.
    """

    def __init__(self, groups: Sequence[Any]) -> None:
        self.is_holding = False
        for group in groups:
            group.post_backward = partial(self._after_backward, group.post_backward)
            group.reshard = partial(self._unless_holding, group.reshard)

    def _after_backward(self, stock: Callable[..., None], *args: Any) -> None:
        self.is_holding |= torch.is_grad_enabled()  # in backward, that means create_graph
        self._unless_holding(stock, *args)

    def _unless_holding(self, stock: Callable[..., None], *args: Any) -> None:
        if not self.is_holding:
            stock(*args)
