"""What one step holds after each operation, and when it needs each weight."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor


class Weight(NamedTuple):
    elements: int
    itemsize: int
    is_trained: bool
    unit: int | None
    """Which of FSDP's units gathers it: 0 is the root, and None means that it stays whole."""

    @property
    def bytes(self) -> int:
        return self.elements * self.itemsize


class Use(NamedTuple):
    tick: int
    weight: int
    in_backward: bool


@dataclass
class Timeline:
    """A tick is one operation."""

    activations: list[int] = field(default_factory=list)
    """The bytes that live at each tick, without weights and finished gradients."""
    uses: list[Use] = field(default_factory=list)
    gradients: list[Use] = field(default_factory=list)
    backward_start: int | None = None
    carried: int = 0
    """The bytes that the loop still holds when the step ends, such as its outputs."""
    products: list[tuple[int, ...]] = field(default_factory=list)
    """The shapes of the forward pass's matrix products."""


@dataclass(frozen=True, kw_only=True)
class Trace:
    """One rank's step, under no engine. Sizes are in bytes."""

    weights: Sequence[Weight] = ()
    buffers: int = 0
    batch: int = 0
    trains: bool = False
    state: int | None = None
    """The optimizers'. None if they could not be traced."""
    scratch: int = 0
    """What their step needs for a moment."""
    is_fusable: bool = False
    timeline: Timeline | None = None
    untraced: str | None = None
    """Why ``state`` or ``timeline`` is missing."""
    accumulates: bool = False
    keeps_gradients: bool = False
    """The last step's live through the forward pass, as in a Trainer."""
    rows: int | None = None
    step_rows: int | None = None
    """The rows of one optimizer step, on all ranks together."""
    is_plain_loop: bool = True
    against_recomputing: str | None = None
    against_splitting: str | None = None
    terms: Sequence[float] = ()
    """Of a loss without ``mean_over``. They are the same for any number of rows if it is their mean."""
    notes: Sequence[str] = ()


class Recorder:
    """Follows storages as torch's ``MemTracker`` does. That keeps only peaks, and visits each module each operation."""

    def __init__(self, weights: Sequence[Tensor] = ()) -> None:
        self.timeline = Timeline()
        self.total = 0
        self._storages = [each.untyped_storage() for each in weights]  # held, so that their ids last
        self._weights = {id(storage): index for index, storage in enumerate(self._storages)}
        self._live: dict[int, tuple[int, object]] = {}

    @property
    def is_after_backward(self) -> bool:
        return self.timeline.backward_start is not None and not _in_backward()

    def note(self, operation: object, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        timeline, in_backward = self.timeline, _in_backward()
        tick = len(timeline.activations)
        if in_backward and timeline.backward_start is None:
            timeline.backward_start = tick
        if operation is torch.ops.aten.mm.default and timeline.backward_start is None:
            timeline.products.append(tuple(outputs[0].shape))
        given = [id(each.untyped_storage()) for each in inputs if each.layout is torch.strided]
        timeline.uses += [Use(tick, self._weights[key], in_backward) for key in given if key in self._weights]
        for storage in (each.untyped_storage() for each in outputs if each.layout is torch.strided):
            if (key := id(storage)) not in given and key not in self._live:
                self._live[key] = (storage.nbytes(), weakref.ref(storage, partial(self._forget, key)))
                self.total += storage.nbytes()
        timeline.activations.append(self.total)

    def note_gradient(self, weight: int, parameter: Tensor) -> None:
        """From here on, the engine decides how long it lives."""
        self.timeline.gradients.append(Use(len(self.timeline.activations) - 1, weight, True))
        if parameter.grad is not None and parameter.grad.layout is torch.strided:
            key = id(parameter.grad.untyped_storage())
            if key in self._live:
                size, reference = self._live[key]
                self._live[key], self.total = (0, reference), self.total - size

    def _forget(self, key: int, _: object) -> None:
        self.total -= self._live.pop(key)[0]


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
