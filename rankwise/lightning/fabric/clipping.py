"""``fabric.clip_gradients``, which returns the norm and takes any order of it."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.optim import Optimizer

from rankwise.diagnostics.activity import operation
from rankwise.strategies import Strategy
from rankwise.strategies.gradients import parameters_of


def clip_by_norm(core: Strategy, optimizer: Optimizer, limit: float, order: float, *, must_be_finite: bool) -> Tensor:
    """Collective. Returns the norm of the whole, unscaled gradients before clipping."""
    core.stepper.finish(optimizer)
    parameters, gradients = parameters_of(optimizer), core.gradients
    with operation("gradient clipping"):
        norm = gradients.norm(parameters, order)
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
