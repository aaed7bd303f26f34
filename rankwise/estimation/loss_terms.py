"""Telling from a loss's graph whether it is a mean over rows, as it must be for a batch to be taken in parts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from rankwise.data.counts import IGNORED_LABEL

_SUM_REDUCTION = 2
_LINEAR = ("Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze")


def terms_of(loss: Tensor, scale: float, rows: int) -> list[float]:
    """A number for each reduction in ``loss * scale``. For a mean over rows, none of them depends on ``rows``."""
    with _disable_current_modes():  # what this computes is no part of the traced step
        return list(_terms(loss.grad_fn, scale, rows))


def _terms(node: Any, factor: float | None, rows: int) -> Iterator[float]:
    """``factor`` is what the result of ``node`` is multiplied by, or None where it is not just multiplied."""
    edges = [edge for edge in getattr(node, "next_functions", ()) if edge[0] is not None]
    if not edges:
        return
    kind = node.name().partition("Backward")[0]
    if shapes := [shape for before, index in edges if (shape := before._input_metadata[index].shape)]:
        size = max(map(math.prod, shapes))
        if factor is None or (kind.startswith("NllLoss") and _weighs_labels(node, rows)):
            yield size
        else:
            is_sum = kind == "Sum" or getattr(node, "_saved_reduction", None) == _SUM_REDUCTION
            yield abs(factor) * size if is_sum else 1
        return
    if factor is not None and kind in ("Mul", "Div"):
        if (number := _number(node._saved_other)) is not None:
            factor = factor * number if kind == "Mul" else factor / (number or 1)
        elif kind == "Div":  # by what may have been counted in the batch, as mask.sum() is
            factor = None
    elif kind not in (*_LINEAR, "Mean", "Sum"):
        factor = None
    for before, _ in edges:
        yield from _terms(before, factor, rows)


def _number(operand: object) -> float | None:
    """Autograd saves a Python number as a tensor that, unlike any other, yields to every dtype of its kind."""
    if not isinstance(operand, Tensor):
        return operand if isinstance(operand, int | float) else None
    narrow = torch.zeros((), dtype=torch.float16 if operand.is_floating_point() else torch.int8)
    is_number = operand.element_size() == 8 and torch.result_type(operand, narrow) is narrow.dtype
    return float(operand) if is_number else None


def _weighs_labels(node: Any, rows: int) -> bool:
    """Whether a cross-entropy divides by something that varies. A causal model ignores one label in every row."""
    if node._saved_reduction == _SUM_REDUCTION:
        return False
    if node._saved_weight is not None or (node._saved_ignore_index - IGNORED_LABEL) % 2**64:  # it may be unsigned
        return True
    labels = node._saved_target
    return type(labels) is not Tensor or int((labels == IGNORED_LABEL).sum()) not in (0, rows)
