"""Which optimizers still do one process's update when each rank gives them a part of the weights."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from rankwise.containers import tensors_in
from rankwise.errors import ConfigurationError

ELEMENTWISE = ("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
"""Those of ``torch.optim``."""
_USES_ALL_GRADIENTS = re.compile(r"lbfgs|prodigy.*|dadapt.*|l?dog|dowg|[a-z]?sam", re.IGNORECASE)
_SWAPS_WEIGHTS = re.compile(r"eval|swap_\w+")
_REDUCES = re.compile(r"(_foreach_|linalg_)?(sum|mean|median|std|var|amax|amin|v?dot|(vector_|matrix_)?norm)")


def refuse_if_it_needs_all_weights(optimizer: Optimizer, cause: str) -> None:
    """For an engine that spreads the optimizer's state. ``cause`` says how, in a clause that starts the error."""
    kind = type(optimizer)
    if any(_USES_ALL_GRADIENTS.fullmatch(each.__name__) for each in kind.__mro__):
        raise ConfigurationError(
            f"{cause}, and {kind.__name__} needs them whole: it steers by a statistic of all gradients. "
            "Use an elementwise optimizer such as AdamW, or strategy='ddp'."
        )
    if swaps := [name for name in dir(kind) if _SWAPS_WEIGHTS.fullmatch(name)]:
        raise ConfigurationError(
            f"{cause}, so {kind.__name__}.{swaps[0]}() could not swap the weights for those in its state. "
            "Keep the average in a second model, or use strategy='ddp'."
        )


def has_known_step(optimizer: Optimizer, known: tuple[str, ...] = ELEMENTWISE) -> bool:
    """Whether its ``step`` is that of a ``known`` class. A subclass with a step of its own may do anything."""
    return next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind)).__name__ in known


class ReductionsRefused(TorchFunctionMode):
    """Around an unknown optimizer's step on slices, where a sum or a norm would cover this rank's slice alone."""

    def __init__(self, optimizer: Optimizer, cause: str, advice: str) -> None:
        super().__init__()
        self._name, self._cause, self._advice = type(optimizer).__name__, cause, advice

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        is_extreme = name in ("max", "min") and len(args) == 1 and not kwargs
        if (is_extreme or _REDUCES.fullmatch(name)) and any(map(Tensor.dim, tensors_in(args))):
            raise ConfigurationError(
                f"{self._cause}, and {self._name} needs them whole: its step takes a {name.lstrip('_')}(), which "
                f"would differ from one process's. {self._advice}"
            )
        return func(*args, **(kwargs or {}))
