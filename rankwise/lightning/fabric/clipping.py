"""``fabric.clip_gradients``, which returns the norm and takes any order of it."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.diagnostics.activity import operation
from rankwise.strategies import Strategy
from rankwise.strategies.gradients import Gradients, parameters_of


def clip_by_norm(core: Strategy, optimizer: Optimizer, limit: float, order: float, *, must_be_finite: bool) -> Tensor:
    """Collective. Returns the norm of the whole, unscaled gradients before clipping."""
    core.stepper.finish(optimizer)
    parameters, gradients = parameters_of(optimizer), core.gradients
    with operation("gradient clipping"):
        norm = gradients.norm(parameters) if order == 2 else _norm(gradients, parameters, order)
        # An overflow is routine under loss scaling, which skips that step.
        if must_be_finite and core.scaler is None and not norm.isfinite():
            raise RuntimeError(
                f"The total norm of order {order} of the gradients is non-finite, so they cannot be clipped. "
                "To scale them by it all the same, pass error_if_nonfinite=False."
            )
        if order != 2:
            gradients.scale(parameters, (limit / (norm + 1e-6)).clamp(max=1.0))
    if order == 2:
        core.stepper.clip(optimizer, norm=limit)
    if gradients.group is None:
        return norm
    return norm.to(torch.promote_types(parameters[0].dtype, torch.float32))


@torch.no_grad()
def _norm(gradients: Gradients, parameters: list[Tensor], order: float) -> Tensor:
    pieces, group = gradients.pieces(parameters), gradients.group
    if group is None:
        return nn.utils.get_total_norm([each for tensors, _ in pieces for each in tensors], order)
    total = torch.zeros((), dtype=torch.float64, device=group.device)
    for tensors, share in pieces:
        if tensors and share:
            own = nn.utils.get_total_norm(tensors, order).to(total)
            total = (
                total.maximum(own.nan_to_num(math.inf, math.inf)) if order == math.inf else total + own**order * share
            )
    group.reduce_(total, "max" if order == math.inf else "sum")
    return total if order == math.inf else total ** (1 / order)
