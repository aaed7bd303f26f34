"""A loader as a loop reads it: in step with the other ranks, and able to say where it stands."""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from rankwise.context import RankContext
from rankwise.data import lockstep, randomness
from rankwise.data.counts import rows_in
from rankwise.data.inspection import Memory, has_own_iter, is_stateful, iterate, length_of, overlaid
from rankwise.data.lockstep import CursorBatches, LoaderCursor
from rankwise.data.purpose import Purpose
from rankwise.data.workers import shield_workers
from rankwise.diagnostics import activity
from rankwise.rank_zero import rank_zero_info

Position = dict[str, Any]
_MOST_AHEAD = 8  # batches. The lockstep and Lightning's fetcher each read one ahead.


class Point(NamedTuple):
    """A cursor, and the random states of the batches that had been read ahead when it was reached."""

    cursor: LoaderCursor | None
    ahead: tuple[randomness.RandomState, ...] = ()


class Reader:
    """Any iterable, as it is. Subclasses split theirs.

    Iterating a reader is collective.
    """

    kind = "stream"

    def __init__(self, context: RankContext, loader: Iterable[Any], purpose: Purpose) -> None:
        self.context = context
        self._loader: Callable[[], Any] = lambda: loader
        self.purpose = purpose
        self.cursor: LoaderCursor | None = None
        """That of the latest batch, or None before the first pass."""
        self.paused = False
        """While true, a pass is empty and reads nothing."""
        self.reads_ahead = False
        """Whether a batch may be read before the previous one's step."""
        self.limit: int | None = None
        """The most batches that the loop will take from a pass."""
        self.ends_at_its_length = False
        """The loop never asks for more batches than the loader's length, and some loaders raise if anybody does."""
        self.was_warm = False
        """Its persistent workers were running when the checkpoint was saved."""
        self.digests: list[int | None] | None = None
        """Of every batch to predict on, where the ranks' first were identical."""
        self._memory = Memory(loader)
        self._batch_size = getattr(loader, "batch_size", None)
        self._lengths: list[int | None] | None = None
        self._prepared: Callable[[], CursorBatches] | None = None
        self._compared = False

    @property
    def loader(self) -> Any:
        return self._loader()

    @property
    def shown(self) -> Any:
        """What users get to see: this rank's part, which it can iterate alone."""
        return self.loader

    def hold_weakly(self, loader: Iterable[Any]) -> None:
        """Do not keep ``loader`` alive."""
        if self.loader is loader:
            self._loader = weakref.ref(loader)

    @property
    def is_warm(self) -> bool:
        return bool(getattr(self.loader, "persistent_workers", False)) and (self.cursor is not None or self.was_warm)

    @property
    def batches_a_step(self) -> int:
        """How many ``global_batch_size`` puts into one optimizer step."""
        return 1

    def agree_on_length(self) -> None:
        """Collective."""
        if self.context.world_size > 1:
            self._lengths = self.context.world.gather_objects(length_of(self.loader))
            if self.purpose is Purpose.TRAIN and None not in self._lengths and len(set(self._lengths)) > 1:
                lockstep.warn_uneven(self.context, self._lengths.index(len(self)))

    def __len__(self) -> int:
        if self._lengths is None:
            return len(self.loader)
        known = [length for length in self._lengths if length is not None]
        if len(known) < len(self._lengths):
            raise TypeError(f"This {type(self.loader).__name__} has no length.")
        return min(known) if self.purpose is Purpose.TRAIN else max(known)

    # Reading.

    def __iter__(self) -> Iterator[Any]:
        if self.paused:
            return iter(())
        prepared, self._prepared = self._prepared, None
        self.agree_on_length()
        with activity.loading:
            batches = self._open() if prepared is None else prepared()
        return self._deliver(self._in_step(batches))

    def _deliver(self, batches: CursorBatches) -> Iterator[Any]:
        while True:
            with activity.loading:
                fetched = next(batches, None)
            if fetched is None:
                break
            batch, cursor = fetched
            self.cursor = cursor
            if self.purpose is Purpose.TRAIN and not cursor.filler:
                activity.current().rows += len(cursor.indices) if type(cursor.indices) is list else rows_in(batch)
            yield batch
        self.cursor = LoaderCursor(ended=True, state=self._loader_state())

    def _in_step(self, batches: CursorBatches) -> CursorBatches:
        if self.context.world_size == 1:
            return batches
        if self.ends_at_its_length and (length := length_of(self.loader)) is not None:
            batches = islice(batches, max(0, length - (self.cursor.steps if self.cursor else 0)))
        if self.purpose is Purpose.TRAIN:
            self.reads_ahead = True
            if self.limit is not None:  # a stream may go on in the next epoch from wherever it was left
                batches = islice(batches, max(0, self.limit - (self.cursor.steps if self.cursor else 0)))
            return lockstep.until_first_ends(self._compare(batches), self.context)
        return lockstep.until_last_ends(self._compare(batches), self.context)

    def _open(self) -> CursorBatches:
        """Start a pass. Like ``iter(loader)``, it starts the workers but asks for no batch."""
        origin = [self._memory.capture_all()] if self.purpose is Purpose.TRAIN else []
        self.cursor = first = LoaderCursor(place=origin, state=self.cursor.state if self.cursor else None)
        iterator = self._start()

        def batches() -> Iterator[Any]:
            if origin:
                origin.append(self._memory.capture_all())
            yield from iterator

        return self._with_cursors(batches(), first)

    def _start(self) -> Iterator[Any]:
        return self._iterate({})

    def _iterate(self, overlay: dict[str, Any], *, resumed: bool = False) -> Iterator[Any]:
        loader = self.loader
        if not isinstance(loader, DataLoader):
            return iterate(loader)
        shield_workers(loader, self.context.options)
        if resumed or self.was_warm:
            # The unbroken run does not seed workers here, so leave the generators that it does use alone.
            overlay = overlay | {"generator": torch.Generator().set_state(torch.get_rng_state())}
            self.was_warm = False
        with overlaid(loader, overlay):
            iterator = iterate(loader)

        def batches() -> Iterator[Any]:
            with overlaid(loader, overlay):  # a subclass's __iter__ may be a generator, which starts only now
                head = list(islice(iterator, 1))
            yield from head
            if head:
                yield from iterator

        return batches()

    def _with_cursors(self, batches: Iterator[Any], previous: LoaderCursor, ahead: Sequence[str] = ()) -> CursorBatches:
        """``ahead``: the random states in which the saved run had already read the next batches."""
        replays = [randomness.decode(state) for state in ahead]
        draws_here = self.purpose is Purpose.TRAIN and not getattr(self.loader, "num_workers", 0)
        linked: deque[LoaderCursor] = deque()
        for steps in count(previous.steps + 1):
            live = randomness.capture() if replays else None
            if replays:
                randomness.restore(replays.pop(0))
            before = randomness.capture() if draws_here and self.reads_ahead else None
            try:
                batch = next(batches)
            except StopIteration:
                return
            finally:
                if live is not None:
                    randomness.restore(live)
            cursor = LoaderCursor(steps=steps, place=previous.place, state=self._loader_state())
            batch = self._annotate(batch, cursor)
            if before is not None:
                previous.following = (before, cursor)
                linked.append(previous)
                # Or whoever holds an old cursor holds a random state for every batch since.
                if len(linked) > _MOST_AHEAD:
                    linked.popleft().following = None
            previous = cursor
            yield batch, cursor

    def _annotate(self, batch: object, cursor: LoaderCursor) -> object:
        """Fill in the cursor of a batch that was just read, and return the batch for the loop."""
        return batch

    def _loader_state(self) -> Any:
        loader = self.loader
        return copy.deepcopy(loader.state_dict()) if self.purpose is Purpose.TRAIN and is_stateful(loader) else None

    def _compare(self, batches: CursorBatches) -> CursorBatches:
        """Notice ranks that read the same data."""
        parts = self.context.data_replica[1]
        if self._compared or parts == 1:
            yield from batches
            return
        self._compared = True
        head = list(islice(batches, 1))
        firsts = self.context.gather_parts(lockstep.digest(head[0][0]) if head else None)
        known = [first for first in firsts if first is not None]
        if len(set(known)) < len(known):
            lockstep.warn_identical(self.context, self.loader, self.purpose)
        if self.purpose is not Purpose.PREDICT or len(known) < parts or len(set(known)) > 1:
            yield from chain(head, batches)
            return
        self.digests = []
        for batch, cursor in chain(head, batches):
            self.digests.append(lockstep.digest(batch))
            yield batch, cursor

    # Position.

    def point(self, cursor: LoaderCursor | None) -> Point:
        ahead, following = [], None if cursor is None else cursor.following
        while following is not None:
            ahead.append(following[0])
            following = following[1].following
        return Point(cursor, tuple(ahead))

    @property
    def layout(self) -> list[int]:
        """What must be unchanged for a count of batches to mean the same rows."""
        return [self.context.data_replica[1], self._batch_size if isinstance(self._batch_size, int) else 1]

    def position(self, point: Point, *, epoch_over: bool = False) -> Position:
        """This rank's position, in a form that ``weights_only`` loads."""
        cursor = point.cursor
        if cursor is not None and cursor.micro_batch is not None and not cursor.micro_batch.is_last:
            # Gradients are not saved, so the step's rows come again.
            start = replace(cursor, steps=cursor.steps - cursor.micro_batch.index - 1, resumed=True, state=None)
            point = Point(cursor := self._without_rows(start, cursor.micro_batch.used))
        position: Position = {
            "kind": self.kind,
            "index": self.context.data_replica[0],
            "layout": self.layout,
            "memory": randomness.encode(self._memory.capture()),
            "warm": self.is_warm,
            "state": None if cursor is None else cursor.state,
            "ended": cursor is None or cursor.ended,
            "pass": None,
        }
        if cursor is not None and (cursor.steps or cursor.resumed) and not (cursor.ended or epoch_over):
            ahead = [randomness.encode(state) for state in point.ahead]
            position["pass"] = {"steps": cursor.steps, "ahead": ahead, **self._describe(cursor)}
        return position

    def _without_rows(self, cursor: LoaderCursor, rows: int) -> LoaderCursor:
        """The cursor as if its latest ``rows`` were not used up."""
        return cursor

    def _describe(self, cursor: LoaderCursor) -> dict[str, Any]:
        return {"origin": [randomness.encode(state) for state in cursor.place or []]}

    def _own(self, positions: list[Position]) -> Position | None:
        """What this rank's predecessor saved, if the data is cut into as many parts as it was."""
        index, parts = self.context.data_replica
        alike = [saved for saved in positions if saved["index"] == index and saved["layout"][0] == parts]
        return alike[0] if alike else None

    def seek(self, positions: list[Position]) -> int:
        """Collective: make the next pass go on from every rank's saved position. Returns the batches that are done."""
        own = self._own(positions)
        self.was_warm = positions[0]["warm"]
        self.cursor = None
        with randomness.set_aside():
            if positions[0]["pass"] is not None:
                return self._seek_into_pass(positions, own)
            if own is not None and own["state"] is not None and is_stateful(self.loader):
                self._seek_between_passes(own)
            elif positions[0]["state"] is not None and positions[0]["kind"] == "stream":
                self._start_over(positions[0])
            if own is not None or self.context.rank == 0:
                self._memory.restore(randomness.decode((own or positions[0])["memory"]))
        return 0

    def leave_pass(self) -> None:
        """Make the next pass a new one after all."""
        self._prepared = None

    def stay_ended(self) -> None:
        """Make the next pass an empty one."""
        self._prepared = lambda: iter(())

    def _seek_between_passes(self, own: Position) -> None:
        self.loader.load_state_dict(own["state"])
        self.cursor = LoaderCursor(ended=own["ended"], state=own["state"])
        if not has_own_iter(self.loader):
            iter(self.loader)  # torchdata takes up the old pass here, so that the next is a new one

        def new_pass() -> CursorBatches:
            # The state may be that of the old pass's last batch, from which the loader goes on to find nothing.
            before, warm = randomness.capture(), self.was_warm
            batches = self._open()
            head = list(islice(batches, 1))
            if head:
                return chain(head, batches)
            randomness.restore(before)
            self.was_warm = warm
            return self._open()

        self._prepared = new_pass

    def _seek_into_pass(self, positions: list[Position], own: Position | None) -> int:
        if own is None or "origin" not in (own["pass"] or {}) or (own["kind"] == "dealt") != (self.kind == "dealt"):
            return self._start_over(positions[0])
        saved = own["pass"]
        first = LoaderCursor(steps=saved["steps"], place=[randomness.decode(state) for state in saved["origin"]])
        if own["state"] is not None and is_stateful(self.loader):
            self.loader.load_state_dict(own["state"])
            first.state = own["state"]
            iterator = self._iterate({}, resumed=True)
        else:
            first.steps, repeated = divmod(saved["steps"] * own["layout"][1], self.layout[1])
            if repeated:
                self.context.warn_once(
                    f"The batch size changed from {own['layout'][1]} to {self.layout[1]}, and a stream resumes at a "
                    f"whole batch, so each rank repeats {repeated} rows. shard_streams=True resumes at any row."
                )
            iterator = self._read_past(first)
        self._go_on(iterator, first, saved["ahead"])
        return first.steps

    def _read_past(self, first: LoaderCursor) -> Iterator[Any]:
        """Without a state, the only way to a place in a stream."""
        if first.steps:
            rank_zero_info("Reading past the %d batches of this epoch that are done.", first.steps)
        self._memory.restore_all(first.place[0])
        self.was_warm = False
        iterator = self._iterate({})
        self._memory.restore_all(first.place[-1])
        for batch in islice(iterator, first.steps):
            self._annotate(batch, LoaderCursor())
        return iterator

    def _go_on(self, iterator: Iterator[Any], first: LoaderCursor, ahead: Sequence[str]) -> None:
        self.cursor, first.resumed = first, True
        self._prepared = lambda: self._with_cursors(iterator, first, ahead)

    def _start_over(self, saved: Position) -> int:
        self.context.warn_once(
            f"The checkpoint was saved with the data in {saved['layout'][0]} parts, and its position means "
            f"nothing to this {type(self.loader).__name__} in {self.layout[0]}, so its data starts over and "
            "rows will repeat. Resume with the same loader and number of ranks, or let rankwise split the loader."
        )
        return 0
