"""Parameters that some ranks use in a step and others do not."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from rankwise.collectives import Collective


class UnusedParameters:
    """``fully_shard`` reduces only the gradients that exist, so ranks that used different parameters would mix them up.

    This puts zeros in the gaps, and afterwards takes away those that no rank had: one process would not update them.
    """

    def __init__(self, groups: Sequence[Any]) -> None:
        self._parameters = [parameter for group in groups for parameter in group.fsdp_params]
        self._invented: set[Any] = set()
        for group in groups:
            group.post_backward = partial(self._fill_and_reduce, group, group.post_backward)

    def _fill_and_reduce(self, group: Any, reduce: Callable[..., None], *args: Any) -> None:
        for parameter in group.fsdp_params if group.is_unsharded else ():
            whole = parameter.unsharded_param
            if whole.grad is not None:
                self._invented.discard(parameter)
            elif whole.requires_grad:
                whole.grad = torch.zeros_like(whole)
                if parameter.sharded_param.grad is None:
                    self._invented.add(parameter)
        reduce(*args)

    def settle(self, collective: Collective) -> None:
        if not self._parameters:
            return
        unused = torch.tensor([each in self._invented for each in self._parameters], dtype=torch.int32, device="cpu")
        collective.reduce_(unused, "min")
        for parameter, nobody_used_it in zip(self._parameters, unused.tolist(), strict=True):
            if nobody_used_it:
                parameter.sharded_param.grad = None
        self._invented.clear()
