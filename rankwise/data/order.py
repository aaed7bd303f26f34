"""One pass of a sampler: drawn on every rank, taken from rank zero, and drawn again on resume."""

from __future__ import annotations

import base64
import zlib
from array import array
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from itertools import chain, islice
from typing import Any

import torch

from rankwise.collectives import Collective
from rankwise.data import randomness
from rankwise.data.inspection import Memory, Source, iterate, length_of

_CHUNK = 1 << 16
_UNSIZED_CHUNK = 1 << 10
_MOST_UNITS = 1 << 28  # held at once. A longer "epoch" stands for an endless one.
_SAMPLE = 1 << 8
Units = MutableSequence[Any]
"""A list, or an array of row numbers."""


class Order:
    """The units that a sampler yields in one pass. With a ``collective``, those that rank zero's sampler yields.

    Every rank draws all the same, so that its random state moves on as one process's would.
    """

    def __init__(self, source: Source, memory: Memory, collective: Collective | None, *, resumable: bool) -> None:
        self._source = source
        self._memory = memory
        shares = collective is not None and collective.size > 1 and not source.is_deterministic
        self._collective = collective if shares else None
        self._resumable = resumable
        self._iterator: Iterator[Any] | None = None
        self._started = False
        self._complete = False
        self._waiting: Units = []
        self._place = 0
        self._origin: list[dict[str, Any]] = []
        self._replayed: list[dict[str, Any]] = []
        # These can always be drawn again, so the start of their order is evidence enough.
        can_redraw = source.is_torchs or source.is_deterministic
        self._keeps_all = resumable and not can_redraw and hasattr(source.sampler, "__len__")
        self._kept: Units = []
        self._seen_before: list[str] | None = None
        self.drawn = 0
        self.exhausted = False

    def open(self) -> None:
        self._note_origin()
        self._iterator = iterate(self._source.sampler)

    def _note_origin(self) -> None:
        # Twice a pass: a sampler may draw when its iterator is made, or when that is first advanced.
        if self._replayed:
            self._memory.restore_all(self._replayed.pop(0))
        if self._resumable:
            self._origin.append(self._memory.capture_all())

    def take(self, count: int) -> Units:
        """The next ``count`` units, or all that are left."""
        while (missing := self._place + count - len(self._waiting)) > 0 and not self.exhausted:
            self._waiting, self._place = _joined(self._waiting[self._place :], self._draw(missing)), 0
        units = self._waiting[self._place : self._place + count]
        self._place += len(units)
        return units

    def _draw(self, count: int) -> Units:
        if self._iterator is None:
            self.open()
        first, self._started = not self._started, True
        if first:
            self._note_origin()
        # Alone, draw no sooner than torch would: a sampler may share a generator with the model.
        if self._collective is None:
            units = self._draw_here(count)
            self.exhausted = len(units) < count
        elif self._complete:
            self._draw_here(1)  # RandomSampler draws once more as it ends, so end it only when one process would
            units, self.exhausted = [], True
        else:
            units = self._draw_together(self._collective, count, first=first)
        room = (_MOST_UNITS if self._keeps_all else _SAMPLE) - self.drawn
        if self._resumable and room > 0:
            self._kept = _joined(self._kept, _packed(units[:room]))
        self.drawn += len(units)
        return units

    def _draw_here(self, count: int) -> Units:
        assert self._iterator is not None
        if self._source.size is not None:
            return list(islice(self._iterator, count))
        # Some batch samplers yield one list again and again.
        return [unit.copy() if type(unit) is list else unit for unit in islice(self._iterator, count)]

    def _draw_together(self, collective: Collective, count: int, *, first: bool) -> Units:
        """All of a sized order at once, so that no later exchange depends on how far a rank's workers read ahead."""
        length = collective.broadcast(length_of(self._source.sampler)) if first else None
        if length is None or length >= _MOST_UNITS:
            wanted = max(count, _UNSIZED_CHUNK)
        else:
            wanted = length if self._source.is_torchs else length + _UNSIZED_CHUNK
            self._complete = self._source.is_torchs
        units: Units = []
        while len(units) < wanted and not self.exhausted:
            size = min(wanted - len(units), _CHUNK)
            chunk = _from_rank_zero(collective, self._draw_here(size))
            self.exhausted = len(chunk) < size
            units = _joined(units, chunk)
        return units

    # Resuming.

    def state(self, used: int) -> dict[str, Any]:
        """What it takes to go on after the first ``used`` units, without the order itself."""
        known = self._kept[:used]
        seen = _bitmap(_rows(known)) if self._keeps_all and len(known) == used else None
        return {
            "origin": [randomness.encode(state) for state in self._origin] if self._seen_before is None else None,
            "used": used,
            "drawn": self.drawn,
            "exhausted": self.exhausted,
            "checksum": _checksum(known),
            "checked": len(known),
            "seen": None if seen is None else [*(self._seen_before or []), seen],
        }

    def replay(self, state: dict[str, Any], skip: int) -> bool:
        """Draw the saved pass again and pass over ``skip`` units. False if the sampler gave another order."""
        self._replayed = [randomness.decode(origin) for origin in state["origin"] or []]
        for start in range(0, skip, _CHUNK):
            if not self.take(min(_CHUNK, skip - start)):
                break
        # The saved generators had got as far as this, so the sampler must not draw from them for it again.
        ahead = max(state["drawn"] + state["exhausted"], state["used"]) - skip
        back = len(self.take(ahead))
        self._place -= back
        checked = min(state["checked"], _MOST_UNITS if self._keeps_all else _SAMPLE)
        same = checked < state["checked"] or _checksum(self._kept[:checked]) == state["checksum"]
        return bool(state["origin"]) and self.drawn >= state["used"] and same

    def replace(self, units: Units, seen: list[str]) -> None:
        """Go on with ``units``: what is left of an epoch in which the rows in ``seen`` are done."""
        self._waiting, self._place, self._kept = _packed(units), 0, _packed(units[:])
        self.drawn, self.exhausted, self._seen_before, self._keeps_all = len(units), True, seen, True


def unseen(units: Iterable[Any], seen: Sequence[str], *, distinct: bool = False) -> list[Any]:
    """``units`` without one occurrence of each row in ``seen`` or, if ``distinct``, without any repetition."""
    maps = [zlib.decompress(base64.b64decode(text)) for text in seen]
    union = 0
    for bitmap in maps:
        union |= int.from_bytes(bitmap, "little")
    done = bytearray(union.to_bytes(max(map(len, maps), default=0), "little"))

    def is_new(row: int) -> bool:
        byte, bit = row >> 3, 1 << (row & 7)
        done.extend(bytes(max(0, byte + 1 - len(done))))
        was_done = done[byte] & bit
        done[byte] = done[byte] | bit if distinct else done[byte] & ~bit
        return not was_done

    left: list[Any] = []
    for unit in units:
        if not _is_batch(unit):
            left += [unit] * is_new(int(unit))
        elif rows := [row for row in array("q", unit) if is_new(row)]:
            left.append(rows)
    return left


def _is_batch(unit: object) -> bool:
    return isinstance(unit, list) or getattr(unit, "ndim", 0) > 0


def _rows(units: Sequence[Any]) -> array[int] | None:
    """The row numbers in ``units``, or None where the dataset has other keys."""
    if isinstance(units, array):
        return units
    try:
        return array("q", chain.from_iterable(unit if _is_batch(unit) else [unit] for unit in units))
    except (TypeError, OverflowError):
        return None


def _checksum(units: Sequence[Any]) -> int:
    rows = _rows(units)
    return zlib.crc32(repr(list(units)).encode() if rows is None else rows)


def _bitmap(rows: array[int] | None) -> str | None:
    if rows is None:
        return None
    numbers = torch.frombuffer(rows, dtype=torch.int64) if rows else torch.zeros(0, dtype=torch.int64, device="cpu")
    if rows and not 0 <= numbers.min() <= numbers.max() < 8 * _MOST_UNITS:
        return None
    bits = torch.zeros((int(numbers.max()) // 8 + 1 if rows else 1) * 8, dtype=torch.uint8, device="cpu")
    bits[numbers] = 1
    data = bytearray(len(bits) // 8)
    weights = torch.tensor([1 << place for place in range(8)], dtype=torch.uint8, device="cpu")
    torch.frombuffer(data, dtype=torch.uint8).copy_((bits.view(-1, 8) * weights).sum(1, dtype=torch.uint8))
    return base64.b64encode(zlib.compress(data)).decode()


def _packed(units: Units) -> Units:
    """Row numbers take eight bytes each in an array, and forty in a list."""
    if isinstance(units, list) and units and not _is_batch(units[0]):
        try:
            return array("q", units)
        except (TypeError, OverflowError):
            pass
    return units


def _joined(units: Units, more: Units) -> Units:
    if not units or not more:
        return units or more
    if type(units) is not type(more):
        return [*units, *more]
    units += more
    return units


def _from_rank_zero(collective: Collective, units: Units) -> Any:
    """Row numbers, and lists of them, travel as one tensor: pickling them one by one takes ten times as long."""
    sizes = [len(unit) for unit in units] if units and all(type(unit) is list for unit in units) else None
    rows = _packed(units if sizes is None else list(chain.from_iterable(units)))
    header = (len(rows), sizes, None) if isinstance(rows, array) else (0, None, units)
    # Ranks that were seeded alike have drawn the same. Keys that are no numbers are not compared.
    own = repr(sizes).encode() + rows.tobytes() if isinstance(rows, array) and collective.is_large else collective.rank
    if collective.is_known_equal(own):
        return rows if sizes is None else _regrouped(rows, sizes)
    count, sizes, others = collective.broadcast(header)
    if not count:
        return others
    if collective.rank != 0:
        rows = array("q", bytes(8 * count))
    with torch.inference_mode(False):
        collective.broadcast_(torch.frombuffer(rows, dtype=torch.int64))
    if sizes is None:
        return rows[:]  # a copy that can grow: the tensor has lent out this one's buffer
    return _regrouped(rows, sizes)


def _regrouped(rows: Iterable[int], sizes: list[int]) -> list[list[int]]:
    flat = iter(rows)
    return [list(islice(flat, size)) for size in sizes]
