"""A strategy's data: how its loaders are split, and where they stand."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor

from rankwise.context import RankContext
from rankwise.data import positions, randomness
from rankwise.data.choice import choose_reader
from rankwise.data.counts import labels_in
from rankwise.data.fillers import metrics_untouched
from rankwise.data.inspection import epoch_takers, is_map_style, length_of
from rankwise.data.purpose import Purpose
from rankwise.data.reader import Position, Reader
from rankwise.data.splitting import MicroBatch
from rankwise.errors import ConfigurationError

Place = Callable[[Any], Any]


class Feed:
    def __init__(self, context: RankContext) -> None:
        self.context = context
        self.batch_share = 1.0
        """The weight of this rank's batch in a step's mean over ranks, where ranks get unequal batches."""
        self.gathered_rows: int | None = None
        """While ``training_step_end`` or its like runs on all of a replica's ranks alike: the rows of their batch."""
        self.labels: Tensor | None = None
        """Those of the latest batch, while it was still on the host."""
        self.after_training_pass: Callable[[], None] | None = None
        self._micro_batch: MicroBatch | None = None
        self._open_evaluations = 0
        self._open_fillers = 0
        self.open_batches = 0
        """The evaluation batches in progress that are fillers, or that a replica shares."""
        self.was_asked_about_filler = False
        self._share_outside = 1.0
        self.after_fit: dict[str, Any] | None = None
        """The checkpoint entry for where the Trainer's latest fit stopped."""
        self._tracks: list[_Track] = []
        self._lent: dict[ExitStack, int] = {}
        """The evaluation batches that a plain loop has taken and not come back from, and the thread of each."""
        self._unclaimed: list[list[Position]] = []
        self._random_at_batch: randomness.RandomState | None = None
        self._evaluation_was_warm = False

    def __getstate__(self) -> dict[str, Any]:
        closed = dict.fromkeys(("_open_evaluations", "_open_fillers", "open_batches"), 0)  # open passes do not travel
        unset = dict.fromkeys(("_micro_batch", "labels", "after_training_pass"))
        return vars(self) | closed | unset | {"_tracks": [], "_lent": {}}

    def rebind(self, context: RankContext) -> None:
        """Positions outlive a launch, and its groups do not."""
        self.context, self.batch_share = context, 1.0
        for track in self._tracks:
            track.reader.context = context

    @property
    def micro_batch(self) -> MicroBatch | None:
        """Under ``global_batch_size``, the training batch in progress."""
        return None if self._open_evaluations else self._micro_batch

    @property
    def batch_weight(self) -> float:
        """What this rank's batch counts in a mean over the ranks."""
        return self.batch_share * (1 if self.micro_batch is None else self.micro_batch.rows)

    @property
    def has_no_rows(self) -> bool:
        """The current batch only keeps this rank in step."""
        return self._open_fillers > 0 or self.batch_weight == 0

    @property
    def is_filler(self) -> bool:
        """The current batch has no rows, or is being evaluated by another rank too, whose results count."""
        self.was_asked_about_filler = True
        return self.has_no_rows or (self.context.repeats_rows and self.open_batches > 0)

    @contextmanager
    def training(self, micro_batch: MicroBatch) -> Iterator[None]:
        """Around everything that is done with one training batch under ``global_batch_size``."""
        self._micro_batch = micro_batch
        try:
            with nullcontext() if micro_batch.rows else metrics_untouched(lambda: not self._open_evaluations):
                yield
        finally:
            if self._micro_batch is micro_batch:  # a pass that was left may be closed during the next one
                self._micro_batch = None

    def counted_once(self) -> AbstractContextManager[None]:
        """Around everything that is done with one training batch."""
        return metrics_untouched() if self.context.repeats_rows else nullcontext()

    @contextmanager
    def evaluating(self, *, filler: bool) -> Iterator[None]:
        """Around everything that is done with one evaluation batch, which may come in the middle of a training one."""
        self._open_evaluations += 1
        try:
            with self._repeated(filler=filler) if filler or self.context.replica.size > 1 else nullcontext():
                yield
        finally:
            self._open_evaluations -= 1

    @contextmanager
    def _repeated(self, *, filler: bool) -> Iterator[None]:
        if not self.open_batches:
            self._share_outside = self.batch_share
        # Counted, because loaders that are zipped leave their batches in the order in which they entered them.
        self.open_batches += 1
        self._open_fillers += filler
        try:
            # Ranks that divide one batch among them learn only on the way whether they got a row.
            with metrics_untouched(lambda: filler or self.batch_share == 0 or self.context.repeats_rows):
                yield
        finally:
            self.open_batches -= 1
            self._open_fillers -= filler
            self.batch_share = self._share_outside

    # The plain loop.

    def shard(self, loader: Iterable[Any], place: Place, *, train: bool) -> Iterable[Any]:
        """Collective the first time: the plain loop's loader, split, and with ``place`` applied to each batch."""
        if isinstance(loader, Shard):
            loader = loader.given
        if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
            raise ConfigurationError(f"strategy.shard() got {loader!r}, which is not iterable. Pass a DataLoader.")
        purpose = Purpose.TRAIN if train else Purpose.EVALUATE
        known = (track for track in self._tracks if track.given() is loader and track.reader.purpose is purpose)
        if (track := next(known, None)) is None:
            self._tracks.append(track := _Track(choose_reader(self.context, loader, purpose), loader))
            track.reader.agree_on_length()
        shard = Shard(self, track, loader, place)
        track.shards.add(shard)
        return shard

    def _pass(self, track: _Track, loader: Iterable[Any], place: Place) -> Iterator[Any]:
        reader, context = track.reader, self.context
        self._take_over_from_dropped(track)
        if reader.purpose is Purpose.EVALUATE:
            reader.was_warm |= self._evaluation_was_warm and reader.cursor is None
            track.start_epoch(loader)
            for batch in reader:
                with self._lending(filler=reader.cursor is not None and reader.cursor.filler):
                    yield place(batch)
                context.control.poll()
            return
        saved = self._claim(track)
        if saved is not None:
            track.epochs = saved[0]["epochs"] - (saved[0]["pass"] is not None)
        track.start_epoch(loader)
        if saved is not None:
            reader.seek(saved)
            if saved[0]["pass"] is not None and self._random_at_batch is not None:
                # Whatever ran since load() ran before the saved batch in the unbroken run.
                randomness.restore(self._random_at_batch, context.device)
                self._random_at_batch = None
        try:
            for batch in reader:
                self.leave_evaluations()
                self.labels, micro_batch = labels_in(batch), reader.cursor and reader.cursor.micro_batch
                with self.training(micro_batch) if micro_batch else nullcontext(), self.counted_once():
                    yield place(batch)
        finally:
            self.labels = None
        if self.after_training_pass is not None:
            self.after_training_pass()

    @contextmanager
    def _lending(self, *, filler: bool) -> Iterator[None]:
        with ExitStack() as batch:
            batch.enter_context(self.evaluating(filler=filler))
            self._lent[batch] = threading.get_ident()
            batch.callback(self._lent.pop, batch)
            yield

    def leave_evaluations(self) -> None:
        """Training goes on. A loop that keeps one iterator for all its evaluations is still inside a batch of that."""
        for batch, thread in list(self._lent.items()):
            if thread == threading.get_ident():  # another may only be reading ahead
                batch.close()

    def _take_over_from_dropped(self, track: _Track) -> None:
        """A loop that builds a new loader each epoch goes on counting, and leaves no trail of old ones."""
        dropped = [other for other in self._tracks if other.is_dropped and other.reader.purpose is track.reader.purpose]
        self._tracks = [other for other in self._tracks if other not in dropped]
        if track.epochs == 0:
            for other in dropped:
                if other.name == track.name:
                    track.epochs, track.epochs_set = other.epochs, other.epochs_set

    def _claim(self, track: _Track) -> list[Position] | None:
        """The saved position of the same loader: alike loaders are matched in the order in which they were sharded."""
        waiting = [other for other in self._tracks if other.reader.purpose is Purpose.TRAIN and not other.has_claimed]
        for other in waiting:
            alike = [saved for saved in self._unclaimed if saved[0]["name"] == other.name]
            if not alike and len(waiting) == len(self._unclaimed) == 1:
                alike = self._unclaimed
            if alike:
                other.saved = alike[0]
                self._unclaimed = [saved for saved in self._unclaimed if saved is not other.saved]
            other.has_claimed = True
        saved, track.saved = track.saved, None
        return saved

    def state_dict(self) -> dict[str, Any]:
        """Collective: the position of the plain loop's training loaders, in a form that ``weights_only`` loads."""
        training = [track for track in self._tracks if track.reader.purpose is Purpose.TRAIN]
        begun = [track for track in training if track.has_claimed and track.saved is None]
        warm = any(track.reader.is_warm for track in self._tracks if track not in training)
        entry = positions.gather(self.context, [track.position() for track in begun])
        gathered = dict(zip(begun, entry["loaders"], strict=False))
        in_order = (gathered.get(track, track.saved) for track in training)
        entry["loaders"] = [saved for saved in in_order if saved is not None] + self._unclaimed
        return entry | {"evaluation_warm": warm or self._evaluation_was_warm}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a position saved under any world size."""
        if not state:
            return
        self._unclaimed = list(state["loaders"])
        self._evaluation_was_warm = state["evaluation_warm"]
        for track in self._tracks:
            track.saved, track.has_claimed = None, False
        self._random_at_batch = positions.random_state(self.context, state)
        if self._random_at_batch is not None:
            randomness.restore(self._random_at_batch, self.context.device)


def name_of(loader: Iterable[Any]) -> str:
    """Enough to tell a run's loaders apart."""
    data = getattr(loader, "dataset", loader)
    return f"{type(data).__name__}[{length_of(data)}]" if is_map_style(loader) else type(data).__name__


class _Track:
    """What is remembered of one of the plain loop's loaders from one ``shard`` call to the next."""

    def __init__(self, reader: Reader, loader: Iterable[Any]) -> None:
        self.reader = reader
        self.name = name_of(loader)
        self.epochs = 0
        """Passes begun."""
        self.saved: list[Position] | None = None
        self.has_claimed = False
        self.shards: weakref.WeakSet[Shard] = weakref.WeakSet()
        self.epochs_set: list[Any] = []
        try:
            self.given: Callable[[], Iterable[Any] | None] = weakref.ref(loader)
            reader.hold_weakly(loader)
        except TypeError:  # a list
            self.given = lambda: loader

    @property
    def is_dropped(self) -> bool:
        return not self.shards and (self.given() is None or not isinstance(self.given, weakref.ref))

    def start_epoch(self, loader: Iterable[Any]) -> None:
        samplers = epoch_takers(loader)
        for sampler, as_we_left_it in zip(samplers, self.epochs_set + [None] * len(samplers), strict=False):
            if getattr(sampler, "epoch", None) in (None, 0, as_we_left_it):  # else the loop has set it itself
                sampler.set_epoch(self.epochs)
        self.epochs_set = [getattr(sampler, "epoch", None) for sampler in samplers]
        self.epochs += 1

    def position(self) -> Position:
        return self.reader.position(self.reader.point(self.reader.cursor)) | {"name": self.name, "epochs": self.epochs}


class Shard:
    """What ``strategy.shard`` returns. Other attributes are the loader's."""

    def __init__(self, feed: Feed, track: _Track, given: Iterable[Any], place: Place) -> None:
        self._feed = feed
        self._place = place
        self._track = track
        self.given = given

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("given", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.given, name)

    def __len__(self) -> int:
        return len(self._track.reader)

    def __iter__(self) -> Iterator[Any]:
        yield from self._feed._pass(self._track, self.given, self._place)
