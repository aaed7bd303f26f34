"""Reducing scalars by name, when ranks may bring different names in any order."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from operator import truediv
from typing import Generic, TypeVar

import torch
from torch import Tensor

from rankwise.collectives.base import Collective
from rankwise.diagnostics.activity import operation

Name = TypeVar("Name", bound=Hashable)


@dataclass(slots=True)
class Contribution:
    """One rank's part. For ``op="mean"``, ``value`` is the mean over ``weight`` samples."""

    value: Tensor
    op: str = "mean"
    weight: float = 1.0


class NamedReducer(Generic[Name]):
    """Ranks agree on a slot for each name once. After that an exchange is one reduction of a short vector.

    Values on an accelerator are reduced there, apart from the CPU vector that says who took part, so that the host
    never waits for the device. Minima and maxima take one more reduction.
    """

    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        self._ops: dict[Name, str] = {}
        self._dtype = torch.float64 if collective.device.type in ("cpu", "cuda") else torch.float32

    def reduce(self, own: Mapping[Name, Contribution], *, narrow: bool = False) -> dict[Name, Tensor]:
        """Collective: each name that any rank brings, reduced over the ranks that bring it, in one order everywhere.

        With ``narrow`` the results are float32, which spares a cast for each.
        """
        with operation("metric logging", sealed=True):
            return self._reduce(own, torch.float32 if narrow else self._dtype)

    def _reduce(self, own: Mapping[Name, Contribution], dtype: torch.dtype) -> dict[Name, Tensor]:
        on_cpu = self._collective.device.type == "cpu"
        while True:
            parts = [own.get(name) for name in self._ops]
            has_new_names = sum(map(bool, parts)) < len(own)
            header = [float(has_new_names), *(part.weight if part else 0.0 for part in parts)]
            if on_cpu:
                header += [_summand(part, part.value.item()) if part else 0.0 for part in parts]
            has_new_names, *numbers = self._collective.reduce_numbers(header, "sum", torch.float64)
            if not has_new_names:
                break
            mine = {name: part.op for name, part in own.items()}
            for names in [mine] if self._collective.is_known_equal(mine) else self._collective.gather_objects(mine):
                self._ops = self._ops | names | self._ops
        weights, ops = numbers[: len(parts)], list(self._ops.values())
        if not any(weights):
            return {}
        divisors = [weight if weight and op == "mean" else 1.0 for op, weight in zip(ops, weights, strict=True)]
        if on_cpu:
            quotients = torch.tensor(list(map(truediv, numbers[len(parts) :], divisors)), dtype=dtype, device="cpu")
        else:
            quotients = (self._sum_on_device(parts) / self._vector(divisors)).to(dtype)
        values = list(quotients.unbind())
        extremes = [slot for slot, op in enumerate(ops) if weights[slot] and op in ("min", "max")]
        for slot, value in zip(extremes, self._extremes([(ops[slot], parts[slot]) for slot in extremes]), strict=True):
            values[slot] = value.to(dtype)
        return {name: value for name, value, weight in zip(self._ops, values, weights, strict=True) if weight}

    def _sum_on_device(self, parts: list[Contribution | None]) -> Tensor:
        sums = self._stack([part.value if part and part.weight else None for part in parts], absent=0.0)
        sums = sums * self._vector([_summand(part, 1.0) if part else 0.0 for part in parts])
        self._collective.reduce_(sums, "sum")
        return sums

    def _extremes(self, slots: list[tuple[str, Contribution | None]]) -> list[Tensor]:
        if not slots:
            return []
        signs = self._vector([1.0 if op == "max" else -1.0 for op, _ in slots])
        signed = [None if part is None else part.value if op == "max" else -part.value for op, part in slots]
        largest = self._stack(signed, absent=-math.inf)
        self._collective.reduce_(largest, "max")
        return list((largest * signs).unbind())

    def _stack(self, values: list[Tensor | None], *, absent: float) -> Tensor:
        device = self._collective.device
        filler = torch.full((), absent, dtype=self._dtype, device=device)
        return torch.stack(
            [filler if value is None else value.detach().to(device, self._dtype, non_blocking=True) for value in values]
        )

    def _vector(self, numbers: list[float]) -> Tensor:
        return torch.tensor(numbers, dtype=self._dtype, device="cpu").to(self._collective.device, non_blocking=True)


def _summand(part: Contribution, value: float) -> float:
    if not part.weight or part.op in ("min", "max"):
        return 0.0
    return value * part.weight if part.op == "mean" else value
