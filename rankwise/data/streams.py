"""``shard_streams=True``: every rank reads the whole stream, and keeps its part of each step."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat
from typing import Any, NamedTuple, TypeGuard

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import worker as torch_worker

from rankwise.context import RankContext
from rankwise.data import lockstep, randomness
from rankwise.data.inspection import is_map_style, is_stateful, iterate, length_of
from rankwise.data.lockstep import CursorBatches, LoaderCursor
from rankwise.data.purpose import Purpose, batch_split_for, global_rows
from rankwise.data.reader import Position, Reader
from rankwise.data.splitting import BatchSplit, GlobalBatchSplit, MicroBatch, RankBatch
from rankwise.errors import ConfigurationError

_WHOLE = "all"


class StreamBatch(NamedTuple):
    """A batch on its way from a worker, with what the reader must know about it."""

    batch: Any
    filler: bool
    stream: str
    """Which worker's stream it is from, where workers have streams of their own."""
    used: int
    first_digest: int | None
    micro_batch: MicroBatch | None


class _WatchedInfo:
    """Stands in for ``get_worker_info()``, to learn whether the stream splits itself among the workers."""

    def __init__(self, info: torch_worker.WorkerInfo) -> None:
        self.info = info
        self.asked = False

    def __getattr__(self, name: str) -> Any:
        self.asked |= name in ("id", "num_workers")
        value = getattr(self.info, name)
        return value.stream if isinstance(value, StreamPart) else value


def _watch() -> _WatchedInfo | None:
    info: Any = torch_worker.get_worker_info()
    if info is not None and not isinstance(info, _WatchedInfo):
        info = torch_worker._worker_info = _WatchedInfo(info)  # type: ignore[assignment]
    return info  # type: ignore[no-any-return]


def _init_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    _watch()
    if users_init is not None:
        users_init(worker)


class StreamPart(IterableDataset[Any]):
    """One rank's batches of a stream, as lists of rows."""

    def __init__(self, stream: Any, batch_split: BatchSplit, *, batched: bool) -> None:
        self.stream = stream
        self.batch_split = batch_split
        self.batched = batched
        self.annotated = False
        """Yield ``StreamBatch`` entries, fillers included."""
        self.skip: dict[str, int] = {}
        self.most_rows: int | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "stream":
            raise AttributeError(name)
        return getattr(self.stream, name)

    def __iter__(self) -> Iterator[Any]:
        watched = _watch()
        skip, self.skip = self.skip, {}
        # Such a loader may raise when it is read past its length, as one that zips a cycle strictly does.
        rows = islice(iterate(self.stream), length_of(self.stream)) if is_map_style(self.stream) else iter(self.stream)
        return (_StatefulRankBatches if is_stateful(rows) else _RankBatches)(self, rows, watched, skip)


class _SizedPart(StreamPart):
    def __len__(self) -> int:
        # The loader divides it by its batch size.
        return self.batch_split.steps(len(self.stream)) * self.batch_split.size


class _Stateful:
    stream: Any

    def state_dict(self) -> Any:
        return self.stream.state_dict()

    def load_state_dict(self, state: object) -> None:
        self.stream.load_state_dict(state)


class _StatefulPart(_Stateful, StreamPart):
    pass


class _SizedStatefulPart(_Stateful, _SizedPart):
    pass


class _RankBatches:
    def __init__(self, part: StreamPart, rows: Iterator[Any], watched: _WatchedInfo | None, skip: dict[str, int]):
        self.stream = rows
        self._part = part
        self._entries = self._split(watched, skip)

    def __iter__(self) -> _RankBatches:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def _split(self, watched: _WatchedInfo | None, skip: dict[str, int]) -> Iterator[Any]:
        batch_split = self._part.batch_split
        # Not the stream itself: islice would call iter() again, which restarts some streams.
        source = islice(map(next, repeat(self.stream)), self._part.most_rows)
        head = list(islice(source, 1))  # a generator asks which worker it is in only once it runs
        first_digest = lockstep.digest(head)
        worker, workers, name = 0, 1, _WHOLE
        if watched is not None and watched.info.num_workers > 1:
            if watched.asked:
                name = str(watched.info.id)
            else:
                worker, workers = watched.info.id, watched.info.num_workers

        def take(count: int) -> list[Any]:
            rows, head[:] = head[:count], head[count:]
            return rows + list(islice(source, count - len(rows)))

        for start in range(0, skip.get(name, 0), batch_split.stride):
            take(min(batch_split.stride, skip[name] - start))
        # A whole round at a time, so that the stream's state after any batch is one from which all workers can go on.
        while rows := take(batch_split.stride * workers):
            pending = iter(rows)
            rank_batches = list(batch_split.batches(lambda count, pending=pending: list(islice(pending, count))))  # type: ignore[misc]
            for rank_batch in rank_batches[worker::workers]:
                yield from self._entry(rank_batch, name, first_digest)
                first_digest = None
            if len(rows) < batch_split.stride * workers:
                return

    def _entry(self, rank_batch: RankBatch, name: str, first_digest: int | None) -> Iterator[Any]:
        rows = list(rank_batch.units) if self._part.batched else rank_batch.units[0]
        if self._part.annotated:
            yield StreamBatch(rows, rank_batch.filler, name, rank_batch.used, first_digest, rank_batch.micro_batch)
        elif not rank_batch.filler:
            yield rows


class _StatefulRankBatches(_Stateful, _RankBatches):
    pass


def _collate(users_collate: Callable[[Any], Any], entry: object) -> object:
    return entry._replace(batch=users_collate(entry.batch)) if isinstance(entry, StreamBatch) else users_collate(entry)


def _batches_a_stream(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Otherwise the loader is the stream itself, and its finished batches are dealt out."""
    return isinstance(loader, DataLoader) and not is_map_style(loader)


def _split(loader: Iterable[Any], batch_split: BatchSplit, *, annotated: bool) -> Any:
    stream = loader.dataset if _batches_a_stream(loader) else loader
    # Workers with streams of their own each end in a short step, so that their count cannot be told.
    sized = length_of(stream) is not None and (is_map_style(loader) or getattr(loader, "num_workers", 0) <= 1)
    kinds = (_SizedStatefulPart, _StatefulPart) if is_stateful(stream) else (_SizedPart, StreamPart)
    part = kinds[not sized](stream, batch_split, batched=_batches_a_stream(loader) and loader.batch_size is not None)
    part.annotated = annotated
    if not _batches_a_stream(loader):
        return part
    split = copy.copy(loader)
    vars(split).update(
        dataset=part,
        batch_sampler=None,
        drop_last=False,
        collate_fn=partial(_collate, loader.collate_fn),
        _iterator=None,
    )
    return split


class StreamReader(Reader):
    kind = "dealt"

    def __init__(self, context: RankContext, loader: Iterable[Any], purpose: Purpose) -> None:
        super().__init__(context, loader, purpose)
        size, drop_last, self._workers = None, False, 0
        if _batches_a_stream(loader):
            size, drop_last, self._workers = loader.batch_size, loader.drop_last, loader.num_workers
        self._batch_split = batch_split_for(context, purpose, size, drop_last)
        self._shown = _split(loader, self._batch_split, annotated=False)
        own = _split(loader, self._batch_split, annotated=True)
        self._loader = lambda: own
        self._part = own.dataset if _batches_a_stream(loader) else own
        self._skipped: dict[str, int] = {}
        self._used: dict[str, int] = {}
        self._first_digest: int | None = None

    @property
    def shown(self) -> Any:
        return self._shown

    @property
    def batches_a_step(self) -> int:
        return self._batch_split.batches_a_step

    def _iterate(self, overlay: dict[str, Any], *, resumed: bool = False) -> Iterator[Any]:
        if isinstance(self._shown, DataLoader):  # Lightning sets its seeding function on the loader that it was shown
            overlay = overlay | {"worker_init_fn": partial(_init_worker, self._shown.worker_init_fn), "in_order": True}
        self._part.skip = self._skipped
        if self.ends_at_its_length and isinstance(self._part, _SizedPart):  # the whole batches that one process takes
            self._part.most_rows = -(-len(self._part.stream) // self._batch_split.size) * self._batch_split.size
        return super()._iterate(overlay, resumed=resumed)

    def _open(self) -> CursorBatches:
        self._skipped, self._used = {}, {}
        return super()._open()

    def _annotate(self, batch: Any, cursor: LoaderCursor) -> object:
        self._used = cursor.used = self._used | {batch.stream: self._used.get(batch.stream, 0) + batch.used}
        cursor.filler, cursor.micro_batch, self._first_digest = batch.filler, batch.micro_batch, batch.first_digest
        if batch.stream != _WHOLE and isinstance(self._batch_split, GlobalBatchSplit):
            raise ConfigurationError(
                f"global_batch_size={self._batch_split.rows} takes each step's rows from one stream, but this "
                f"{type(self._part.stream).__name__} splits itself among {self._workers} loader workers. "
                "Let rankwise do that, by not asking get_worker_info(), or pass num_workers=1."
            )
        return batch.batch

    def _compare(self, batches: CursorBatches) -> CursorBatches:
        head = list(islice(batches, 1))
        if not self._compared and len(set(self.context.world.gather_objects(self._first_digest))) > 1:
            self.context.warn_once(
                f"shard_streams=True takes a part of each rank's {type(self._part.stream).__name__}, but they begin "
                "with different rows, so rows may be repeated or missed. Shuffle it with one seed on all ranks or, if "
                "it is split by rank already, drop shard_streams. Random augmentation alone does no harm."
            )
        self._compared = True
        yield from head
        yield from batches

    # Position.

    @property
    def layout(self) -> list[int]:
        rows = global_rows(self.context, self.purpose)
        return [self._batch_split.count, self._batch_split.size, self._workers, *([rows] if rows else [])]

    def _without_rows(self, cursor: LoaderCursor, rows: int) -> LoaderCursor:
        return replace(cursor, used={name: used - rows for name, used in (cursor.used or {}).items()})

    def _describe(self, cursor: LoaderCursor) -> dict[str, Any]:
        return super()._describe(cursor) | {"skipped": self._skipped, "used": cursor.used}

    def _own(self, positions: list[Position]) -> Position | None:
        return super()._own(positions) or positions[0]  # all ranks read the same stream

    def _seek_into_pass(self, positions: list[Position], own: Position | None) -> int:
        assert own is not None
        saved = own["pass"]
        if own["kind"] != self.kind:
            return self._start_over(own)
        self._used = saved["used"]
        by_state = own["state"] is not None and is_stateful(self.loader) and is_stateful(self._part.stream)
        if own["layout"] == self.layout:
            self._skipped = {} if by_state else saved["skipped"]
            if own["state"] is None:
                self._used = self._skipped  # reading past the batches counts them again
            super()._seek_into_pass(positions, own)
            assert self.cursor is not None
            self.cursor.used = self._used
            return self.cursor.steps
        if _WHOLE not in self._used and own["layout"][2] != self._workers:
            return self._start_over(own)
        self._skipped = self._used
        first = LoaderCursor(place=[randomness.decode(state) for state in saved["origin"]], used=self._used)
        if by_state and own["layout"][2] == self._workers <= 1:
            self._skipped = {}
            self.loader.load_state_dict(own["state"])
            iterator = self._iterate({}, resumed=True)
        else:
            self._memory.restore_all(first.place[0])
            iterator = self._iterate({})
            self._memory.restore_all(first.place[-1])
            iterator = chain(list(islice(iterator, 1)), iterator)  # skips now, in the saved random state
        self._go_on(iterator, first, ())
        return sum(self._used.values()) // self._batch_split.stride * self.batches_a_step
