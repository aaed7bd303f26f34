"""Which rows of a global order go to which rank. Pure arithmetic."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Tail(enum.Enum):
    """What happens to a last step that has fewer rows than the ranks' batches hold."""

    PAD = enum.auto()
    """Repeat the fewest rows that give all ranks equal batches."""
    DROP = enum.auto()
    EXACT = enum.auto()
    """Equal batches, then the leftover rows on one rank, or one a rank. A rank without one gets a filler."""
    WHOLE = enum.auto()
    """The batches of one process, one a rank. A rank without one gets a filler."""
    WHOLE_DROP = enum.auto()
    """The same without the short batch."""


@dataclass(frozen=True, kw_only=True, eq=False)
class MicroBatch:
    """One rank's batch, as a part of an optimizer step of ``global_batch_size`` rows."""

    rows: int
    """0 for a filler."""
    index: int
    count: int
    """The batches that each rank runs in this step."""
    step_rows: int
    used: int
    """The rows of this step that all ranks together have taken, up to and including this batch."""

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1


class RankBatch(NamedTuple):
    """One rank's units for one step."""

    units: Sequence[Any]
    used: int
    """How many units of the global order the step uses up."""
    filler: bool = False
    micro_batch: MicroBatch | None = None


@dataclass(frozen=True, kw_only=True)
class BatchSplit:
    """Rank ``index`` of ``count`` takes ``size`` consecutive units a step. A unit is a row, or a ready-made batch."""

    index: int
    count: int
    size: int
    tail: Tail

    @property
    def stride(self) -> int:
        return self.size * self.count

    @property
    def batches_a_step(self) -> int:
        """How many batches each rank makes of one stride."""
        return 1

    def steps(self, units: int) -> int:
        """How many batches each rank gets from an order of that many units."""
        full, rest = divmod(units, self.stride)
        if rest == 0 or self.tail is Tail.DROP:
            return full
        if self.tail is Tail.EXACT:
            return full + (rest >= self.count) + (rest % self.count > 0)
        return full + (self.tail is not Tail.WHOLE_DROP or rest >= self.size)

    def batches(self, take: Callable[[int], Sequence[Any]]) -> Iterator[RankBatch]:
        """Split the order from which ``take(n)`` gives the next ``n`` units, or all that are left."""
        while len(units := take(self.stride)) == self.stride:
            yield RankBatch(self._own(units, self.size), self.stride)
        yield from self.last_batches(units)

    def last_batches(self, units: Sequence[Any]) -> Iterator[RankBatch]:
        if not units or self.tail is Tail.DROP:
            return
        if self.tail is Tail.PAD:
            each = -(-len(units) // self.count)
            spare = sorted(units, key=_rows_in) if self.size == 1 else units
            padding = [spare[place % len(spare)] for place in range(each * self.count - len(units))]
            yield RankBatch(self._own([*units, *padding], each), len(units))
        elif self.tail is Tail.EXACT:
            leftover, size = self._leftover(len(units))
            if each := (len(units) - leftover) // self.count:
                yield RankBatch(self._own(units, each), each * self.count)
            if leftover:
                yield self._own_or_filler(units[-leftover:], size)
        else:
            kept = len(units) - (len(units) % self.size if self.tail is Tail.WHOLE_DROP else 0)
            if kept:
                yield self._own_or_filler(units[:kept], self.size)

    def _leftover(self, units: int) -> tuple[int, int]:
        """How many units follow the equal batches, and the size of their batches.

        Not one if that can be helped, since many a step squeezes its batch or takes a variance.
        """
        odd = units % self.count
        together = odd + self.count if odd == 1 else odd
        fits = together <= self.size and units - together >= 2 * self.count
        return (together, together) if fits else (odd, 1)

    def _own(self, units: Sequence[Any], each: int) -> Sequence[Any]:
        # Consecutive, so that neighbours in the order stay in one batch and a gather restores the order.
        return units[self.index * each : (self.index + 1) * each]

    def _own_or_filler(self, units: Sequence[Any], each: int) -> RankBatch:
        own = self._own(units, each)
        return RankBatch(own or units[:each], len(units), filler=not own)


@dataclass(frozen=True, kw_only=True)
class GlobalBatchSplit(BatchSplit):
    """``rows`` a step on any number of ranks, in batches of at most ``size``. No row repeats, except in a filler."""

    rows: int

    @property
    def stride(self) -> int:
        return self.rows

    @property
    def batches_a_step(self) -> int:
        return self._batches_for(self.rows)

    def _batches_for(self, rows: int) -> int:
        return -(-rows // (self.size * self.count))

    def steps(self, units: int) -> int:
        full, rest = divmod(units, self.rows)
        return full * self.batches_a_step + (0 if self.tail is Tail.DROP else self._batches_for(rest))

    def batches(self, take: Callable[[int], Sequence[Any]]) -> Iterator[RankBatch]:
        while len(units := take(self.rows)) == self.rows:
            yield from self._deal(units)
        if units and self.tail is not Tail.DROP:
            yield from self._deal(units)

    def _deal(self, units: Sequence[Any]) -> Iterator[RankBatch]:
        """Evenly over all ranks' batches, so that none is much smaller than the others."""
        count = self._batches_for(len(units))
        each, extra = divmod(len(units), count * self.count)

        def start(place: int) -> int:
            return place * each + min(place, extra)

        for index in range(count):
            first = index * self.count
            own = units[start(first + self.index) : start(first + self.index + 1)]
            used = start(first + self.count)
            micro_batch = MicroBatch(rows=len(own), index=index, count=count, step_rows=len(units), used=used)
            yield RankBatch(own or units[:1], used - start(first), not own, micro_batch)


def _rows_in(unit: object) -> int:
    return len(unit) if isinstance(unit, list) else 1
