"""How far apart two sets of tensors are, and how much of that is rounding."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

_ROUNDING_UNITS = 4


def default_tolerance(dtypes: Iterable[torch.dtype | None]) -> float:
    """For the norm of all gradients. One ReLU that rounding switches moves it by more than float32's last digits."""
    coarsest = max((torch.finfo(each).eps for each in dtypes if each and each.is_floating_point), default=1e-7)
    return 5e-2 if coarsest > 1e-4 else 1e-3 if coarsest > 1e-8 else 1e-6


class GradientGap:
    """A missing gradient counts as zero."""

    def __init__(self, own: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> None:
        self._norms = {name: _norm(own[name]) if name in own else 0.0 for name in {**own, **theirs}}
        their_norms = {name: _norm(gradient) for name, gradient in theirs.items()}
        self._gaps = {
            name: _distance(own[name], theirs[name])
            if name in own and name in theirs
            else norm + their_norms.get(name, 0)
            for name, norm in self._norms.items()
        }
        self.own_norm, self.their_norm = math.hypot(*self._norms.values()), math.hypot(*their_norms.values())
        self.relative = _ratio(math.hypot(*self._gaps.values()), self.own_norm)

    def of(self, name: str) -> float:
        return _ratio(self._gaps[name], self._norms[name])

    def first_beyond(self, tolerance: float) -> str | None:
        """A single gradient may be ten times as far off as the whole, and one that is all but zero is only noise."""
        noise = tolerance * self.own_norm / 100
        for factor in (10, 1) if not self.relative <= tolerance else (10,):
            for name, gap in self._gaps.items():
                if not gap <= factor * tolerance * self._norms[name] + noise:
                    return name
        return None

    def scale(self, tolerance: float) -> float | None:
        """The factor between the ranks' gradients and the one process's, if that is all that separates them."""
        factor = _ratio(self.their_norm, self.own_norm)
        return factor if abs(self.relative - abs(factor - 1)) < tolerance * self.relative else None


def weight_gap(own: Tensor, theirs: Tensor, before: Tensor | None) -> float:
    """The distance beyond rounding, relative to how far either has moved from ``before``."""
    is_rounded = own.is_floating_point() or own.is_complex()
    rounding = _ROUNDING_UNITS * torch.finfo(own.dtype).eps * _norm(own.nan_to_num(0, 0, 0)) if is_rounded else 0.0
    if own.shape != theirs.shape:
        return math.inf
    own, theirs = own.nan_to_num(0, 0, 0), theirs.nan_to_num(0, 0, 0)  # masks and running extremes hold infinities
    if (beyond := _distance(own, theirs) - rounding) <= 0:
        return 0.0
    start = before.nan_to_num(0, 0, 0) if before is not None and before.shape == own.shape else torch.zeros_like(own)
    return _ratio(beyond, max(_distance(own, start), _distance(theirs, start)))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(_wide(tensor)))


def _distance(first: Tensor, second: Tensor) -> float:
    return _norm(_wide(first) - _wide(second)) if first.shape == second.shape else math.inf


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0
