"""Watching a step's operations: to take the chance out of it, and to collect what may explain a difference."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from rankwise.containers import tensors_in

_RANDOM = {
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm", "random_", "uniform_"),
    *("normal", "normal_", "bernoulli", "bernoulli_", "multinomial", "poisson", "exponential_", "log_normal_"),
    *("cauchy_", "geometric_", "_standard_gamma", "_sample_dirichlet"),
}
_MEANS = (
    "mean",
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)
_MEAN_REDUCTION = 1
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), _PACKAGE + os.sep)
_SAMPLED_VALUES = 64

Site = tuple[int, str]
"""How many backward passes of the step came before, and the user's line."""


class Loss(NamedTuple):
    value: float
    weight: float
    """Among the ranks' losses. 0 for a batch that is skipped, or that only keeps the rank in step."""
    is_part: bool
    """The step is one mean over all its batches, rather than the sum of their losses."""
    mean_over: float | None


class Call(NamedTuple):
    """A module's call, with the first values of its first row. That row is rank zero's in both runs."""

    name: str
    kind: str
    inputs: list[list[float]]
    outputs: list[list[float]]


@dataclass
class Evidence:
    """What one process saw on its way to one set of gradients."""

    losses: list[Loss] = field(default_factory=list)
    divisors: dict[Site, list[float]] = field(default_factory=lambda: defaultdict(list))
    """How many items each mean was taken over."""
    draws: dict[Site, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    calls: list[Call] = field(default_factory=list)
    shapes: list[list[tuple[int, ...]]] = field(default_factory=list)
    """Of each batch's tensors."""
    settings: dict[str, Any] = field(default_factory=dict)
    uncontrolled: list[str] = field(default_factory=list)
    """Sources of random numbers that the two runs do not share."""


class Operations(TorchDispatchMode):
    """Sits below autograd, where every kind of dropout is the same operation, in a recomputation too."""

    def __init__(self, on_dropout: Callable[[], None], on_draw: Callable[[str, Site, Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_dropout, self._on_draw = on_dropout, on_draw
        self.evidence = Evidence()
        self.watching = False
        self.module_names: dict[nn.Module, str] = {}

    def __torch_dispatch__(
        self, func: torch._ops.OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not self.watching:
            return func(*args, **kwargs or {})
        if func is torch.ops.aten.bernoulli_.float and args[0].is_floating_point():
            self._on_dropout()
            return args[0].fill_(args[1] if len(args) > 1 else 0.5)  # the mask is then divided by this, its mean
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if name in _RANDOM and type(result) is Tensor and not result.is_meta:
            self._on_draw(name, site := self._site(), result)
            self.evidence.draws[site].append(result.clone())
        elif (divisor := _divisor(name, args, result)) is not None:
            self.evidence.divisors[self._site()].append(divisor)
        return result

    def _site(self) -> Site:
        frame = sys._getframe()
        while frame.f_back is not None and is_library(frame.f_code.co_filename):
            frame = frame.f_back
        return len(self.evidence.losses), f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"

    def note_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> None:
        if self.watching and not self.evidence.losses and module in self.module_names:
            with suppress(RuntimeError):  # under vmap, values cannot be read
                inputs, outputs = _first_values((args, kwargs)), _first_values(output)
                self.evidence.calls.append(Call(self.module_names[module], type(module).__name__, inputs, outputs))


def is_library(filename: str) -> bool:
    return filename.startswith((*_LIBRARIES, "<"))


def _divisor(name: str, args: Sequence[Any], result: Any) -> float | None:
    """The number of items, if this operation takes a mean that is part of the loss."""
    if name in ("nll_loss_forward", "nll_loss2d_forward"):
        return float(result[1]) if args[0].requires_grad and args[3] == _MEAN_REDUCTION else None
    if name not in (*_MEANS, "div") or type(result) is not Tensor or result.ndim or result.is_complex():
        return None
    if not (isinstance(args[0], Tensor) and args[0].requires_grad):
        return None
    return float(args[1]) if name == "div" else float(args[0].numel())


def _first_values(value: object) -> list[list[float]]:
    readable = [each for each in tensors_in(value) if type(each) is Tensor and each.layout is torch.strided]
    rows = [each for each in readable if each.ndim and each.numel() and not (each.is_nested or each.is_complex())]
    return [each.detach()[(0,) * (each.ndim - 1)][:_SAMPLED_VALUES].tolist() for each in rows]
