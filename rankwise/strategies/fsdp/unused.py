"""Parameters that some ranks use in a step and others do not."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rankwise.collectives import Collective
from rankwise.errors import ConfigurationError
from rankwise.strategies.fsdp import compat
from rankwise.strategies.fsdp.routes import DIFFERENT_UNITS
from rankwise.strategies.gradients import highest_on_any_rank
from rankwise.strategies.redirect import intercept


def refuse_sparse_gradients(groups: Sequence[compat.FSDPParamGroup], names: Mapping[Tensor, str]) -> None:
    """Layers with ``sparse=True`` are kept whole. The functional forms show themselves only in backward."""

    def check_and_reduce(group: compat.FSDPParamGroup, reduce: Callable[..., None], *args: Any) -> None:
        for each in group.fsdp_params:
            if (gradient := each.unsharded_param.grad) is not None and gradient.is_sparse:
                raise ConfigurationError(
                    f"{names[each.sharded_param]} got a sparse gradient, which FSDP cannot reduce to shards. Drop "
                    "sparse=True, or keep its module whole with FSDP(ignored_modules=[...])."
                )
        reduce(*args)

    for group in groups:
        intercept(group, "post_backward", partial(check_and_reduce, group))


class UnusedParameters:
    """``fully_shard`` reduces only the gradients that exist, so ranks that used different parameters would mix them up.

    This puts zeros in the gaps, and afterwards takes away those that no rank had: one process would not update them.
    Different units cannot be mended so. Their collectives pair up if their sizes agree, so that is made an error.
    """

    def __init__(self, groups: Sequence[compat.FSDPParamGroup]) -> None:
        self._parameters = [parameter for group in groups for parameter in group.fsdp_params]
        self._invented: set[Any] = set()
        self._order = 0
        """A digest of the units that were reduced since the ranks last compared it."""
        for number, group in enumerate(groups, 1):
            intercept(group, "post_backward", partial(self._fill_and_reduce, number, group))

    def _fill_and_reduce(
        self, number: int, group: compat.FSDPParamGroup, reduce: Callable[..., None], *args: Any
    ) -> None:
        if group.is_unsharded and any(each.unsharded_param.requires_grad for each in group.fsdp_params):
            self._order = (self._order * 1_000_003 + number) % (2**31 - 1)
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
        own = [self._order, -self._order, *(each not in self._invented for each in self._parameters)]
        highest, negated_lowest, *used = highest_on_any_rank(collective, own)
        self._order = 0
        if highest != -negated_lowest:
            raise ConfigurationError(
                "The ranks ran different FSDP units in this step, or ran them in different orders, which mixes up "
                f"their weights. {DIFFERENT_UNITS}"
            )
        for parameter, is_used in zip(self._parameters, used, strict=True):
            if not is_used:
                parameter.sharded_param.grad = None
        self._invented.clear()
