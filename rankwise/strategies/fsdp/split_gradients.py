"""Noticing a parameter that is whole on the ranks of a replica, and that each of them trains on other values."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rankwise.context import RankContext
from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError
from rankwise.strategies.fsdp.shards import is_split_among, local
from rankwise.strategies.replicas import listed

_ROUNDING = 1e-2
"""Of a gradient's norm. Some GPU kernels add in an order that varies."""


class FirstGradients:
    """Compares them once, before the ranks of a replica have averaged any."""

    def __init__(self, context: RankContext, names: Mapping[Tensor, str]) -> None:
        self._context = context
        is_checked = context.replica.size > 1 and context.options.check_replicas
        self._names = {
            parameter: name
            for parameter, name in (names.items() if is_checked else ())
            if not is_split_among(parameter, context.replica_ranks)
        }

    @torch.no_grad()
    def compare(self) -> None:
        names, self._names = self._names, {}
        if not names:
            return
        with operation("replica check", sealed=True):
            ranks = self._context.replica.all_gather(torch.stack([self._summary(each) for each in names]).cpu())
            is_off = ((ranks - ranks[0]).abs().amax((0, 2)) > _ROUNDING * ranks[..., 0].amax(0)).int()
            self._context.world.reduce_(is_off, "max")
        if differing := [name for name, flag in zip(names.values(), is_off.tolist(), strict=True) if flag]:
            raise ConfigurationError(
                f"The ranks that split the model got different gradients for {listed(differing[::-1])}, which each "
                "holds whole. Either such a layer works on split activations, as a norm of each head does: give it "
                "SequenceParallel(sequence_dim=0, use_local_output=True) in the plan. Or no RowwiseParallel layer "
                "joins what a ColwiseParallel one has split, or the ranks were given different inputs. If that is "
                "meant, pass check_replicas=False."
            )

    def _summary(self, parameter: Tensor) -> Tensor:
        if parameter.grad is None or parameter.grad.is_sparse or parameter.is_complex():
            return torch.zeros(2, device=self._context.device)
        values = local(parameter.grad).float()
        return torch.stack([values.norm(), values.sum()]).to(self._context.device)
