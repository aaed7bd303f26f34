"""Map-style loaders, whose sampler we can reach."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import DataLoader

from rankwise.context import RankContext
from rankwise.data import randomness
from rankwise.data.inspection import Source, has_own_iter, is_stateful, length_of, overlaid, samplers_in
from rankwise.data.lockstep import CursorBatches, LoaderCursor
from rankwise.data.order import Order, unseen
from rankwise.data.purpose import Purpose, batch_split_for, global_rows
from rankwise.data.reader import Position, Reader
from rankwise.data.splitting import BatchSplit, RankBatch
from rankwise.data.substitutes import SamplerOverride, indices_of, split_copy

T = TypeVar("T")


class _Place(NamedTuple):
    order: Order
    start: int
    """The unit at which this loader's iterator began."""
    used: int


class IndexedReader(Reader):
    """With ``shared``, ranks take parts of rank zero's order. Without, each follows its own sampler."""

    def __init__(self, context: RankContext, loader: DataLoader[Any], purpose: Purpose, *, shared: bool) -> None:
        super().__init__(context, loader, purpose)
        self._shared = shared
        self.kind = "shared" if shared else "own"
        if shared and (context.world_size > 1 or global_rows(context, purpose)):
            split = split_copy(loader, context, purpose)
            self._loader = lambda: split
        source = Source.of(loader)
        self._attribute, self._outer, self._rows = source.attribute, source.outer, length_of(loader.dataset)
        self._override = SamplerOverride(getattr(self.loader, source.attribute))
        self._issued: deque[tuple[_Place, Any, RankBatch]] = deque()
        self.common_rows = shared
        """Whether an index means the same row on every rank."""

    @property
    def _source(self) -> Source:
        return Source.behind(self._attribute, self._outer)

    def _batch_split(self, *, split: bool) -> BatchSplit:
        return batch_split_for(self.context, self.purpose, self._source.size, self._source.drop_last, split=split)

    @property
    def batches_a_step(self) -> int:
        return self._batch_split(split=self._shared).batches_a_step

    def _order(self) -> Order:
        collective = self.context.world if self._shared else None
        return Order(self._source, self._memory, collective, resumable=self.purpose is Purpose.TRAIN)

    def agree_on_length(self) -> None:
        if not self._shared:
            super().agree_on_length()
        elif self.context.world_size > 1:
            self._lengths = [self.context.world.broadcast(length_of(self.loader))]

    def _in_step(self, batches: CursorBatches) -> CursorBatches:
        if self._shared or self.context.world_size == 1:
            return batches
        source = self._source
        counts_right = source.size is not None and type(source.sampler).__module__.startswith("torch.")
        if counts_right and not has_own_iter(self.loader) and self._lengths and None not in self._lengths:
            if len(set(self._lengths)) == 1:
                return self._compare(batches)
            if self.purpose is Purpose.TRAIN:
                return islice(self._compare(batches), max(0, len(self) - (self.cursor.steps if self.cursor else 0)))
        return super()._in_step(batches)

    def _start(self) -> Iterator[Any]:
        def start() -> tuple[Order, int]:
            order = self._order()
            if not self._source.starts_late:
                order.open()
            return order, 0

        return self._read(start, self._batch_split(split=self._shared), resumed_at=None)

    def _read(
        self, start: Callable[[], tuple[Order, int]], batch_split: BatchSplit, *, resumed_at: int | None
    ) -> Iterator[Any]:
        source, override, loader, first = self._source, self._override, self.loader, self.cursor
        issued: deque[tuple[_Place, Any, RankBatch]] = deque()

        def indices(order: Order, begin: int) -> Iterator[Any]:
            used = begin
            for rank_batch in batch_split.batches(order.take):
                used += rank_batch.used
                chosen = indices_of(source, rank_batch)
                if used > (resumed_at or 0) or self.cursor is not first:  # else the loader is skipping ahead
                    issued.append((_Place(order, begin, used), chosen, rank_batch))
                yield chosen

        def with_override(action: Callable[[], T]) -> T:
            override.indices = lambda: indices(*start())
            try:
                with overlaid(loader, {source.attribute: override}):
                    return action()
            finally:
                override.indices = None

        def batches(iterator: Iterator[Any]) -> Iterator[Any]:
            own_iter = has_own_iter(loader)  # which may turn to the sampler at any time
            end = object()
            while (batch := with_override(lambda: next(iterator, end)) if own_iter else next(iterator, end)) is not end:
                self._issued = issued
                yield batch

        # An iterator that the loader keeps may stem from a look at it outside the loop.
        if getattr(loader, "_initial_iter_for_state_dict", False):
            vars(loader).update(_initial_iter_for_state_dict=False, _iterator=None)
        if hasattr(getattr(loader, "_iterator", None), "_index_sampler"):
            loader._iterator._index_sampler = override
        overlay = {}
        if self.purpose is not Purpose.TRAIN and batch_split.count > 1 and not getattr(loader, "in_order", True):
            self.context.warn_once(
                "in_order=False is set aside for evaluation on several ranks, which must reach the last rows together."
            )
            overlay["in_order"] = True
        return batches(with_override(lambda: self._iterate(overlay, resumed=resumed_at is not None)))

    def _annotate(self, batch: object, cursor: LoaderCursor) -> object:
        if self._issued:
            cursor.place, cursor.indices, rank_batch = self._issued.popleft()
            cursor.filler, cursor.micro_batch = rank_batch.filler, rank_batch.micro_batch
        return batch

    # Position.

    @property
    def layout(self) -> list[int]:
        rows = global_rows(self.context, self.purpose)
        return [self.context.data_replica[1], self._batch_split(split=self._shared).size, *([rows] if rows else [])]

    def _without_rows(self, cursor: LoaderCursor, rows: int) -> LoaderCursor:
        return replace(cursor, place=cursor.place._replace(used=cursor.place.used - rows))

    def _describe(self, cursor: LoaderCursor) -> dict[str, Any]:
        place = cursor.place
        if not isinstance(place, _Place):  # a subclass that never asked its sampler
            return super()._describe(cursor)
        if self._shared and self.context.rank != 0:
            return {}
        return {
            "order": place.order.state(place.used),
            "start": place.start,
            "rows": self._rows if self.loader is None else length_of(self.loader.dataset),
            "common": self.common_rows,
            "batched": self._source.size is None,
        }

    def _seek_into_pass(self, positions: list[Position], own: Position | None) -> int:
        lead = positions[0] if self._shared else own
        if "order" not in positions[0]["pass"]:
            unsplit = self.context.world_size == 1 or not self._shared
            return super()._seek_into_pass(positions, own) if unsplit else self._start_over(positions[0])
        if positions[0]["pass"]["rows"] != length_of(self.loader.dataset) and self._shared:
            self.context.warn_once(
                f"The dataset had {positions[0]['pass']['rows']} rows when the checkpoint was saved mid-epoch and has "
                f"{length_of(self.loader.dataset)} now, so the epoch's data starts over."
            )
            return 0
        before = self._memory.capture()
        replayable = lead is not None and self._means_the_same(lead)
        steps = self._replay(lead, own) if lead is not None and self._everywhere(replayable) else None
        if steps is None:
            steps = self._leave_out_seen(positions)
        is_heir = own is not None or (self._shared and self.context.rank == 0)
        self._memory.restore(randomness.decode((own or positions[0])["memory"]) if is_heir else before)
        return self._start_over(positions[0]) if steps is None else steps

    def _means_the_same(self, saved: Position) -> bool:
        """Whether the saved count of units is one of our sampler's units."""
        alike = saved["kind"] == self.kind or saved["layout"][0] == self.layout[0] == 1
        return bool(alike and saved["pass"]["batched"] == (self._source.size is None))

    def _everywhere(self, true_here: bool) -> bool:
        return all(self.context.world.gather_objects(true_here))

    def _replay(self, lead: Position, own: Position | None) -> int | None:
        saved, loader = lead["pass"], self.loader
        unchanged = own is not None and own["layout"] == self.layout
        sampler_has_state = any(is_stateful(sampler) for sampler in samplers_in(self._source.outer))
        keeps_state = own is not None and own["state"] is not None and is_stateful(loader) and not sampler_has_state
        # Such a loader finds its own way to the saved batch, from wherever its iterator began.
        skips_itself = keeps_state and type(loader).__iter__ is not DataLoader.__iter__
        used = saved["order"]["used"]
        begin = saved["start"] if skips_itself and unchanged else used
        order = self._order()
        if not self._everywhere(order.replay(saved["order"], begin)):
            return None
        if own is not None and keeps_state and (unchanged or not skips_itself):
            loader.load_state_dict(own["state"])
        batch_split = self._batch_split(split=self._shared)
        steps = saved["steps"]
        if not unchanged:
            units = length_of(self._source.sampler) if length_of(self) is not None else None
            steps = (
                used // batch_split.stride * batch_split.batches_a_step
                if units is None
                else batch_split.steps(units) - batch_split.steps(max(0, units - used))
            )
            steps = self.context.world.broadcast(steps)
        first = LoaderCursor(
            steps=steps, place=_Place(order, begin, used), state=own["state"] if own and unchanged else None
        )
        self._continue(first, batch_split, own["pass"]["ahead"] if own and unchanged else ())
        return int(steps)

    def _leave_out_seen(self, positions: list[Position]) -> int | None:
        """Where the order cannot be drawn again: a new one, without the rows that are done."""
        saved = [position["pass"] for position in positions if "order" in (position["pass"] or {})]
        own = self._own(positions)
        together = self.common_rows and saved[0]["common"]
        if not together:
            saved = [own["pass"]] if own is not None and own["kind"] == "own" and not self._shared else []
        known = bool(saved) and all(entry["order"]["seen"] is not None for entry in saved)
        if not self._everywhere(known and length_of(self._source.sampler) is not None):
            return None
        seen = sorted({text for entry in saved for text in entry["order"]["seen"]})
        order = self._order()
        units = order.take(length_of(self._source.sampler) or 0)
        regrouped = together and not self._shared
        if regrouped:
            parts = self.context.gather_parts(list(units))
            units = [unit for step in zip_longest(*parts) for unit in step if unit is not None]
        left = unseen(units, seen, distinct=regrouped)
        if self._source.size is not None and not regrouped and saved[0]["order"]["origin"] and len(saved) == 1:
            left = left[: max(0, len(units) - saved[0]["order"]["used"])]  # a sampler may draw with replacement
        order.replace(left, seen)
        batch_split = self._batch_split(split=together)
        steps = min(self.context.world.gather_objects(batch_split.steps(len(left))))
        done = max(0, (length_of(self) or 0) - steps)
        self._continue(LoaderCursor(steps=done, place=_Place(order, 0, 0)), batch_split, ())
        return done

    def _continue(self, first: LoaderCursor, batch_split: BatchSplit, ahead: Sequence[str]) -> None:
        def start() -> tuple[Order, int]:
            return (self._order(), 0) if self.cursor is not first else first.place[:2]

        self.cursor, first.resumed = first, True
        self._prepared = lambda: self._with_cursors(
            self._read(start, batch_split, resumed_at=first.place.used), first, ahead
        )
