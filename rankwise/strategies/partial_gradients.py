"""Clipping and unscaling where each rank holds only a part of the gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rankwise.collectives import Collective
from rankwise.errors import ConfigurationError


def refuse_optimizers(optimizers: Sequence[Optimizer], kinds: Any, strategy: str) -> None:
    for optimizer in optimizers:
        if isinstance(optimizer, kinds):
            raise ConfigurationError(
                f"strategy={strategy!r} gives each rank a part of the gradients, and {type(optimizer).__name__} "
                "needs them whole. Use another optimizer, or strategy='ddp'."
            )


def clip_by_norm(
    collective: Collective, parts: Sequence[tuple[list[Tensor], int]], limit: float, *, uncounted: Sequence[Tensor] = ()
) -> None:
    """Clip by the norm over all ranks. Each part is this rank's gradients, and how many ranks hold those same ones.

    ``uncounted`` are scaled too, but another rank counts them.
    """
    squares = torch.zeros((), dtype=torch.float64, device=collective.device)
    for gradients, copies in parts:
        if gradients:
            wide = torch.promote_types(gradients[0].dtype, torch.float32)
            norms = torch.stack(torch._foreach_norm(gradients, 2, dtype=wide))
            squares += norms.to(squares).square().sum() / copies
    collective.reduce_(squares, "sum")
    factor = (limit / (squares.sqrt() + 1e-6)).clamp(max=1.0)
    for gradients, _ in parts:
        _multiply(gradients, factor)
    _multiply(list(uncounted), factor)


def clip_by_value(gradients: Sequence[Tensor], limit: float) -> None:
    for gradient in gradients:
        gradient.clamp_(-limit, limit)


def unscale_together(collective: Collective, scaler: Any, optimizer: Optimizer, parts: Sequence[list[Tensor]]) -> None:
    """Unscale this rank's gradients, so that an overflow on any rank makes all of them skip the step."""
    finite = torch.ones((), dtype=torch.float32, device=collective.device)
    for gradients in parts:
        if gradients:
            finite *= torch.stack(torch._foreach_norm(gradients, torch.inf)).isfinite().all().to(finite)
    collective.reduce_(finite, "min")
    # The scaler sees one gradient, the same on all ranks: infinite after an overflow, else 1. It leaves 1 / scale.
    probe = torch.zeros_like(finite)
    probe.grad = finite.reciprocal()
    groups, optimizer.param_groups = optimizer.param_groups, [{"params": [probe]}]
    try:
        scaler.unscale(optimizer)
    finally:
        optimizer.param_groups = groups
    for gradients in parts:
        _multiply(gradients, probe.grad)


def _multiply(gradients: list[Tensor], factor: Tensor) -> None:
    if gradients:
        first = gradients[0]
        torch._foreach_mul_(gradients, factor.to(first.device, torch.promote_types(first.dtype, torch.float32)))
