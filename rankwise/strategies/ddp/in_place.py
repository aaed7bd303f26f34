"""Averaging gradients where autograd leaves them, without DDP's reducer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from rankwise.accelerators import heap
from rankwise.collectives import Collective
from rankwise.strategies import replicas
from rankwise.strategies.mapped_building import is_viewed


class InPlaceAverager:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = list(parameters)
        self._top_of_heap: object = None

    def versions(self) -> list[int | None]:
        """A parameter's entry changes when a backward pass gives it a gradient."""
        return [None if each.grad is None else each.grad._version for each in self._parameters]

    def unchanged_since(self, versions: Sequence[int | None]) -> set[Tensor]:
        return {each for each, was, now in zip(self._parameters, versions, self.versions(), strict=True) if was == now}

    def average(self, collective: Collective) -> None:
        """Collective."""
        for parameter in self._parameters:
            # Views that are added get their gradients in the same memory, be they of parameters or of inputs.
            if parameter.grad is not None and _has_memory(parameter.grad) and is_viewed(parameter.grad):
                parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)
        replicas.average_gradients(collective, self._parameters)
        gradients = (each.grad for each in self._parameters)
        self._top_of_heap = heap.topmost(each for each in gradients if each is not None and _has_memory(each))


def _has_memory(gradient: Tensor) -> bool:
    return type(gradient) is Tensor and gradient.is_cpu and not (gradient.is_sparse or gradient._is_zerotensor())
