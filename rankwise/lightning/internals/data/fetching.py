"""A ``CombinedLoader`` that iterates our readers, and remembers what it has fetched."""

from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from rankwise.data.lockstep import LoaderCursor
from rankwise.data.reader import Reader
from rankwise.lightning.internals.stock_types import CombinedLoader, EvaluationLoop, FitLoop, PredictionLoop

DataLoop = FitLoop | EvaluationLoop | PredictionLoop


class Fetch(NamedTuple):
    """Where each loader stands after one combined batch."""

    cursors: list[LoaderCursor | None]
    filler: bool
    cycled: list[bool]
    """Which loaders have been through once already, where short ones start over."""
    loader: int
    repeats: bool
    """Some loaders gave a filler and others did not, so the filler's rows count again."""


class CombinedReader:
    """Takes over a ``CombinedLoader``'s iteration. It is ``combined.combined_reader`` until ``release``."""

    def __init__(self, combined: Any, readers: list[Reader]) -> None:
        self.readers = readers
        self.shown: list[Any] | None = None
        """The loaders, while the readers have their place. Workers that start then may pickle the Trainer."""
        self.fetches: deque[Fetch] = deque(maxlen=4)
        self.on_fetch: Callable[[Fetch], None] | None = None
        self.cycled: list[bool] = []
        """For the next pass."""
        self.stock: Any = type(combined)
        combined.combined_reader = self
        # iter() and next() look only at the class, and the loop has made this object and keeps it in a local variable.
        combined.__class__ = _delegating(combined.__class__)

    def start(self, combined: Any) -> Any:
        self.fetches.clear()
        self.shown, combined._flattened = combined._flattened, self.readers
        try:
            iterator = self.stock.__iter__(combined)
        finally:
            combined._flattened, self.shown = self.shown, None
        if self.cycled:
            combined._iterator._consumed, self.cycled = self.cycled, []
        return iterator

    def fetch(self, combined: CombinedLoader) -> Any:
        before = [reader.cursor for reader in self.readers]
        fetched = self.stock.__next__(combined)
        cursors = [reader.cursor for reader in self.readers]
        new = [
            cursor for cursor, old in zip(cursors, before, strict=True) if cursor and cursor is not old and cursor.steps
        ]
        cycled = list(getattr(combined._iterator, "_consumed", ()))
        fillers = {cursor.filler for cursor in new}
        self.fetches.append(Fetch(cursors, fillers == {True}, cycled, fetched[2], repeats=len(fillers) > 1))
        if self.on_fetch is not None:
            self.on_fetch(self.fetches[-1])
        return fetched


@cache
def _delegating(stock: type) -> type:
    methods = {
        "__iter__": lambda combined: combined.combined_reader.start(combined),
        "__next__": lambda combined: combined.combined_reader.fetch(combined),
        "__reduce_ex__": lambda combined, protocol: (object.__new__, (stock,), _ordinary_state(combined)),
    }
    return type(stock.__name__, (stock,), methods)


def _ordinary_state(combined: Any) -> dict[str, Any]:
    state = {name: value for name, value in vars(combined).items() if name != "combined_reader"}
    state["_flattened"] = combined.combined_reader.shown or combined._flattened
    if combined._iterator is not None:  # after an exception, Lightning's teardown asks it for its length
        state["_iterator"] = type(combined._iterator)(state["_flattened"], combined._limits)
    return state


def combined_reader_of(loop: DataLoop) -> CombinedReader | None:
    combined_reader = getattr(loop._combined_loader, "combined_reader", None)
    return combined_reader if isinstance(combined_reader, CombinedReader) else None


def readers_of(loop: DataLoop) -> list[Reader]:
    return [] if (combined := combined_reader_of(loop)) is None else combined.readers


def current_fetch(loop: DataLoop) -> Fetch | None:
    """That of the batch which the loop has last been given. Its fetcher may hold a later one."""
    combined_reader = combined_reader_of(loop)
    behind = len(getattr(loop._data_fetcher, "batches", ())) + 1
    fetches = deque() if combined_reader is None else combined_reader.fetches
    return fetches[-behind] if len(fetches) >= behind else None


def release(loop: DataLoop) -> None:
    """Leave an ordinary ``CombinedLoader`` behind."""
    if (combined_reader := combined_reader_of(loop)) is not None:
        combined = loop._combined_loader
        combined.__class__, combined.__dict__ = combined_reader.stock, _ordinary_state(combined)
