"""Comparing what must be equal on all ranks: replicated weights, and the optimizers' settings."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from numbers import Real

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.checkpoints.checksums import checksums, has_plain_values
from rankwise.checkpoints.state import TrainingState
from rankwise.collectives import Collective
from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError
from rankwise.strategies.replicas import listed, without_ignored

_ROUNDING = 1e-5
"""Ranks on unlike processors may round differently. So much of a tensor's norm, or of a setting, passes for that."""
_OPT_OUT = "If the ranks are meant to differ, pass check_replicas=False."
_SEARCH = (
    "A hyperparameter search must draw its values once: run it with launcher='spawn', or seed it alike on all ranks."
)
Settings = dict[str, tuple[object, ...]]


def compare_structure(group: Collective, module: nn.Module) -> None:
    """Collective, before an engine takes ``module``: tensors of unequal sizes would hang or crash its broadcast."""
    named = without_ignored(module, module.named_parameters())
    own = [(name, list(each.shape)) for name, each in named if has_plain_values(each)]
    with operation("replica check", group.size, sealed=True):
        first, *others = [own] if group.is_known_equal(own) else group.gather_objects(own)
    for rank, theirs in enumerate(others, 1):
        for (name, shape), (other, found) in zip_longest(first, theirs, fillvalue=("nothing", None)):
            if shape != found:
                left, right = (f"{n} of shape {s}" if s is not None else n for n, s in ((name, shape), (other, found)))
                raise ConfigurationError(
                    f"The ranks have built different models: rank 0 has {left} where rank {rank} has {right}. {_SEARCH}"
                )


class ReplicaCheck:
    """Ranks exchange one number. Only if it differs do they look for the place."""

    def __init__(self, group: Collective) -> None:
        self._group = group
        self._agreed_at: int | None = None

    def compare(self, state: TrainingState, optimizers: Sequence[Optimizer], step: int, *, weights: bool) -> None:
        """Collective. Raises ``ConfigurationError`` on every rank. Without ``weights``, only settings count."""
        settings = dict(_settings(state, optimizers))
        tensors = state.replicated_weights() if weights else {}
        tensors = dict(without_ignored(state.module, tensors.items()))
        sums = dict(zip(tensors, checksums(tensors.values()), strict=True))
        fingerprint = zlib.crc32(repr((settings, sums)).encode())
        with operation("replica check", self._group.size, sealed=True):
            bounds = torch.tensor([fingerprint, -fingerprint], device="cpu")
            self._group.reduce_(bounds, "max")
            if bounds.sum().item():
                self._compare_settings(settings, step)
                self._compare_weights(tensors, sums, step)
        self._agreed_at = step

    def _when(self, step: int) -> str:
        if self._agreed_at is None:
            return f"That is at step {step}, the first at which they were compared; they last agreed before training."
        return f"That is at step {step}, and they last agreed at step {self._agreed_at}."

    def _compare_settings(self, own: Settings, step: int) -> None:
        first, *others = self._group.gather_objects(own)
        for rank, theirs in enumerate(others, 1):
            for name in first | theirs:
                left, right = first.get(name, ("missing",)), theirs.get(name, ("missing",))
                if len(left) != len(right) or not all(map(_is_close, left, right)):
                    raise ConfigurationError(
                        f"The ranks differ in {name}: it is {_shown(left)} on rank 0 and {_shown(right)} on rank "
                        f"{rank}. {self._when(step)} A scheduler that follows a metric, such as ReduceLROnPlateau, "
                        "needs the same value on all ranks: pass it through strategy.reduce, or log it with "
                        f"sync_dist=True. {_SEARCH} {_OPT_OUT}"
                    )

    def _compare_weights(self, tensors: dict[str, Tensor], sums: dict[str, int], step: int) -> None:
        ranks = self._group.gather_objects({name: (str(tensors[name].shape), sums[name]) for name in tensors})
        differing = []
        for name in dict.fromkeys(name for found in ranks for name in found):
            seen = {found.get(name, (None, 0)) for found in ranks}
            if len(seen) > 1 and (len({shape for shape, _ in seen}) > 1 or not self._is_rounding(tensors[name])):
                differing.append(name)
        if differing:
            raise ConfigurationError(
                f"The ranks hold different values of {listed(differing)}. {self._when(step)} Either code sets a weight "
                "from its rank's own rows or random numbers, or a gradient was made or changed after the ranks had "
                "averaged them. Change weights inside `with strategy.whole_weights():`, which gives all ranks the same "
                f"values, and let the strategy run every backward pass. {_OPT_OUT}"
            )

    def _is_rounding(self, tensor: Tensor) -> bool:
        own = tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float32))
        first = own.clone()
        self._group.broadcast_(first)
        limit = max(_ROUNDING, torch.finfo(tensor.dtype).eps / 8) if tensor.is_floating_point() else _ROUNDING
        gap = torch.where((own == first) | (own.isnan() & first.isnan()), 0, own - first)
        size = torch.linalg.vector_norm(torch.where(first.isfinite(), first, 0))
        return bool(self._group.reduce(int(torch.linalg.vector_norm(gap) <= limit * size), "min"))


def _settings(state: TrainingState, optimizers: Sequence[Optimizer]) -> Iterator[tuple[str, tuple[object, ...]]]:
    for number, optimizer in enumerate(optimizers):
        yield f"the class of optimizer {number}", (type(optimizer).__name__,)
        for index, group in enumerate(state.groups(optimizer)):
            for key, value in group.items():
                values = tuple(map(_plain, value if isinstance(value, tuple | list) else [value]))
                if key != "params" and all(isinstance(each, Real | str | None) for each in values):
                    name = "the learning rate (lr)" if key == "lr" else key
                    yield f"{name} of group {index} in optimizer {number}", values


def _plain(value: object) -> object:
    return value.item() if type(value) is Tensor and value.numel() == 1 else value


def _is_close(left: object, right: object) -> bool:
    if isinstance(left, float) and isinstance(right, float):
        return math.isclose(left, right, rel_tol=_ROUNDING) or (math.isnan(left) and math.isnan(right))
    return left == right


def _shown(values: tuple[object, ...]) -> str:
    return str(values[0] if len(values) == 1 else values)
