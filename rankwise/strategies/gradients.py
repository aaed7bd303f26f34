"""The arithmetic on gradients. An engine supplies its local pieces, and the group that they are spread over."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.collectives import Collective
from rankwise.precision.scaling import LossScaler
from rankwise.strategies.parameter_classes import stored_gradient


class Pieces(NamedTuple):
    """Gradients or parts of them, on one device. None is empty."""

    tensors: list[Tensor]
    share: float = 1.0
    """How much they count in the norm: 1 / n where n ranks hold the same values, 0 where another rank counts them."""


class Gradients:
    """By default each rank holds them whole. An engine that partitions them gives its group, and overrides ``pieces``.

    All ranks call each method alike, between backward and the step. None makes the host wait for the device.
    """

    reduces_every_backward = False
    """Backward communicates even while accumulating, so no rank can sit one out."""
    edits_while_accumulating = True
    """``edit`` between the backward passes of a step costs neither memory nor communication."""
    are_on_parameters = True
    """The optimizer finds them in ``parameter.grad``. If not, the engine hands it slices, and fuses those itself."""

    def __init__(self, group: Collective | None = None) -> None:
        self.group = group

    def exist(self, parameters: Iterable[Tensor]) -> bool:
        """Whether this rank holds a gradient, or a part of one, for any of these. Never communicates."""
        return any(stored_gradient(each) is not None for each in parameters)

    def pieces(self, parameters: Sequence[Tensor]) -> list[Pieces]:
        """What this rank holds of the gradients of ``parameters``."""
        return [Pieces([dense_values(each) for each in parameters if each.grad is not None])]

    def edit(self, parameters: Sequence[Tensor], change: Callable[[list[Tensor]], object]) -> None:
        """Apply an elementwise, in-place ``change``. Override it if writing to the pieces does not reach the step."""
        for tensors, _ in self.pieces(parameters):
            if tensors:
                change(tensors)

    def scale(self, parameters: Sequence[Tensor], factor: Tensor) -> None:
        """Multiply by a tensor of no dimensions, which has the same value on every rank."""

        @torch.no_grad()
        def multiply(tensors: list[Tensor]) -> None:
            for device, dtype in dict.fromkeys((each.device, each.dtype) for each in tensors):
                alike = [each for each in tensors if each.dtype is dtype and each.device == device]
                wide = dtype if factor.dtype is dtype else torch.promote_types(dtype, torch.float32)
                near = factor.to(dtype=wide).to(device, non_blocking=device.type == "cuda")
                torch._foreach_mul_(alike, near)  # one kernel, if the dtypes agree

        self.edit(parameters, multiply)

    def clamp(self, parameters: Sequence[Tensor], limit: float) -> None:
        self.edit(parameters, lambda tensors: [each.detach().clamp_(-limit, limit) for each in tensors])

    @torch.no_grad()
    def norm(self, parameters: Sequence[Tensor], order: float = 2) -> Tensor:
        """The norm of the whole gradients."""
        pieces = self.pieces(parameters)
        if self.group is None:
            return nn.utils.get_total_norm([each for tensors, _ in pieces for each in tensors], order)
        total = torch.zeros((), dtype=torch.float64, device=self.group.device)
        for tensors, share in pieces:
            if tensors and share:
                own = _norms(tensors, order).to(total)
                if order == torch.inf:  # a transport's maximum may drop a NaN
                    total = total.maximum(own.max().nan_to_num(torch.inf, torch.inf))
                else:
                    total += own.pow(order).sum() * share
        self.group.reduce_(total, "max" if order == torch.inf else "sum")
        return total if order == torch.inf else total.pow(1 / order)

    def clip(self, parameters: Sequence[Tensor], *, norm: float | None, value: float | None) -> None:
        if value is not None:
            self.clamp(parameters, value)
        if norm is not None:
            self.scale(parameters, (norm / (self.norm(parameters) + 1e-6)).clamp(max=1.0))

    def unscale(self, optimizer: Optimizer, scaler: LossScaler) -> None:
        """Undo the loss scale. An overflow on any rank makes all of them skip the step."""
        if self.group is None:
            scaler.unscale(optimizer)
            return
        parameters = parameters_of(optimizer)
        held = [tensors for tensors, _ in self.pieces(parameters) if tensors]
        if highest_on_any_rank(self.group, [len(held)]) == [0]:  # a skipped batch has no gradients, and no step
            return
        finite = torch.ones((), dtype=torch.float32, device=self.group.device)
        for tensors in held:
            finite *= _norms(tensors, torch.inf).isfinite().all().to(finite)
        self.group.reduce_(finite, "min")
        # The scaler sees one gradient, the same on all ranks: infinite after an overflow, else 1. It leaves 1 / scale.
        probe = torch.zeros_like(finite)
        probe.grad = finite.reciprocal()
        groups, optimizer.param_groups = optimizer.param_groups, [{"params": [probe]}]
        try:
            scaler.unscale(optimizer)
        finally:
            optimizer.param_groups = groups
        self.scale(parameters, probe.grad)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def dense_values(parameter: Tensor) -> Tensor:
    """The parameter's gradient or, of a sparse one, its values with each element once."""
    assert parameter.grad is not None
    if not parameter.grad.is_sparse:
        return parameter.grad
    parameter.grad = parameter.grad.coalesce()
    return parameter.grad.values()


def highest_on_any_rank(group: Collective, values: Iterable[int]) -> list[int]:
    """Collective, on the host: for each place in ``values``, the largest number or flag that a rank has there."""
    return group.reduce_numbers(list(values), "max", torch.int32)


def used_on_any_rank(group: Collective, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Collective: those that have a gradient on some rank. The others must keep None, as in one process."""
    return list(compress(parameters, highest_on_any_rank(group, (each.grad is not None for each in parameters))))


def _norms(tensors: list[Tensor], order: float) -> Tensor:
    real = [each.abs() if each.is_complex() else each for each in tensors]
    wide = torch.float64 if any(each.dtype is torch.float64 for each in real) else torch.float32
    return torch.stack(torch._foreach_norm(real, order, dtype=wide))
