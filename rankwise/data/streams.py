"""``shard_streams=True``: every rank reads the whole stream, and keeps its part of each step."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import worker as torch_worker

from rankwise.data import lockstep, randomness
from rankwise.data.dealing import Deal, Hand
from rankwise.data.inspection import is_stateful, length_of
from rankwise.data.lockstep import Mark, Marked
from rankwise.data.purpose import Purpose, deal_for
from rankwise.data.reader import Position, Reader

if TYPE_CHECKING:
    from rankwise.strategies.engine import Engine

_WHOLE = "all"


class Dealt(NamedTuple):
    """A batch on its way from a worker, with what the reader must know about it."""

    batch: Any
    filler: bool
    stream: str
    """Which worker's stream it is from, where workers have streams of their own."""
    used: int
    first_digest: int | None


class _WatchedInfo:
    """Stands in for ``get_worker_info()``, to learn whether the stream splits itself among the workers."""

    def __init__(self, info: Any) -> None:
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

    def __init__(self, stream: Any, deal: Deal, *, batched: bool) -> None:
        self.stream = stream
        self.deal = deal
        self.batched = batched
        self.marked = False
        """Yield ``Dealt`` entries, fillers included."""
        self.skip: dict[str, int] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "stream":
            raise AttributeError(name)
        return getattr(self.stream, name)

    def __iter__(self) -> Iterator[Any]:
        watched = _watch()
        skip, self.skip = self.skip, {}
        rows = iter(self.stream)
        return (_StatefulHands if is_stateful(rows) else _Hands)(self, rows, watched, skip)


class _SizedPart(StreamPart):
    def __len__(self) -> int:
        return self.deal.steps(len(self.stream)) * self.deal.size  # the loader divides it by its batch size


class _Stateful:
    stream: Any

    def state_dict(self) -> Any:
        return self.stream.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.stream.load_state_dict(state)


class _StatefulPart(_Stateful, StreamPart):
    pass


class _SizedStatefulPart(_Stateful, _SizedPart):
    pass


class _Hands:
    def __init__(self, part: StreamPart, rows: Iterator[Any], watched: _WatchedInfo | None, skip: dict[str, int]):
        self.stream = rows
        self._part = part
        self._entries = self._deal(watched, skip)

    def __iter__(self) -> _Hands:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def _deal(self, watched: _WatchedInfo | None, skip: dict[str, int]) -> Iterator[Any]:
        deal = self._part.deal
        source = map(next, repeat(self.stream))  # islice would call iter() again, which restarts some streams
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

        for start in range(0, skip.get(name, 0), deal.stride):
            take(min(deal.stride, skip[name] - start))
        # A whole round at a time, so that the stream's state after any batch is one from which all workers can go on.
        while rows := take(deal.stride * workers):
            pending = iter(rows)
            hands = list(deal.hands(lambda count, pending=pending: list(islice(pending, count))))  # type: ignore[misc]
            for hand in hands[worker::workers]:
                yield from self._entry(hand, name, first_digest)
                first_digest = None
            if len(rows) < deal.stride * workers:
                return

    def _entry(self, hand: Hand, name: str, first_digest: int | None) -> Iterator[Any]:
        rows = list(hand.units) if self._part.batched else hand.units[0]
        if self._part.marked:
            yield Dealt(rows, hand.filler, name, hand.used, first_digest)
        elif not hand.filler:
            yield rows


class _StatefulHands(_Stateful, _Hands):
    pass


def _collate(users_collate: Callable[[Any], Any], entry: Any) -> Any:
    return entry._replace(batch=users_collate(entry.batch)) if isinstance(entry, Dealt) else users_collate(entry)


def _split(loader: Any, deal: Deal, *, marked: bool) -> Any:
    is_torchs = isinstance(loader, DataLoader)
    stream = loader.dataset if is_torchs else loader
    # Workers with streams of their own each end in a short step, so that their count cannot be told.
    sized = length_of(stream) is not None and getattr(loader, "num_workers", 0) <= 1
    kinds = (_SizedStatefulPart, _StatefulPart) if is_stateful(stream) else (_SizedPart, StreamPart)
    part = kinds[not sized](stream, deal, batched=is_torchs and loader.batch_size is not None)
    part.marked = marked
    if not is_torchs:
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

    def __init__(self, strategy: Engine, loader: Any, purpose: Purpose) -> None:
        super().__init__(strategy, loader, purpose)
        is_torchs = isinstance(loader, DataLoader)
        self._deal = deal_for(
            strategy, purpose, loader.batch_size if is_torchs else None, is_torchs and loader.drop_last
        )
        self._shown = _split(loader, self._deal, marked=False)
        own = _split(loader, self._deal, marked=True)
        self._loader = lambda: own
        self._part = own.dataset if is_torchs else own
        self._workers = loader.num_workers if is_torchs else 0
        self._skipped: dict[str, int] = {}
        self._used: dict[str, int] = {}
        self._first_digest: int | None = None

    @property
    def shown(self) -> Any:
        return self._shown

    def _iterate(self, overlay: dict[str, Any], *, resumed: bool = False) -> Iterator[Any]:
        if isinstance(self._shown, DataLoader):  # Lightning sets its seeding function on the loader that it was shown
            overlay = overlay | {"worker_init_fn": partial(_init_worker, self._shown.worker_init_fn), "in_order": True}
        self._part.skip = self._skipped
        return super()._iterate(overlay, resumed=resumed)

    def _open(self) -> Marked:
        self._skipped, self._used = {}, {}
        return super()._open()

    def _annotate(self, batch: Any, mark: Mark) -> Any:
        self._used = mark.used = self._used | {batch.stream: self._used.get(batch.stream, 0) + batch.used}
        mark.filler, self._first_digest = batch.filler, batch.first_digest
        return batch.batch

    def _compare(self, batches: Marked) -> Marked:
        head = list(islice(batches, 1))
        if not self._compared and len(set(self._strategy.gather_objects(self._first_digest))) > 1:
            self._strategy.feed.warn_once(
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
        return [self._deal.count, self._deal.size, self._workers]

    def _describe(self, mark: Mark) -> dict[str, Any]:
        return super()._describe(mark) | {"skipped": self._skipped, "used": mark.used}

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
            assert self.mark is not None
            self.mark.used = self._used
            return self.mark.steps
        if _WHOLE not in self._used and own["layout"][2] != self._workers:
            return self._start_over(own)
        self._skipped = self._used
        first = Mark(place=[randomness.decode(state) for state in saved["origin"]], used=self._used)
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
        return sum(self._used.values()) // self._deal.stride
