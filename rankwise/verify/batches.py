"""The training batches: recorded by the ranks, and served again to the one process.

Replaying them, rather than reading the loader twice, makes shuffling, augmentation and the batch size beside the point.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from torch.utils.data import DataLoader, default_collate

from rankwise.containers import tensors_in
from rankwise.data.lockstep import LoaderCursor, digest
from rankwise.data.reader import Position, Reader
from rankwise.data.splitting import MicroBatch
from rankwise.data.streams import StreamBatch
from rankwise.verify.joining import join
from rankwise.verify.trace import PICKLING_ERRORS, Trace, dumps


@dataclass(frozen=True, kw_only=True)
class RecordedBatch:
    batch: Any
    samples: bytes | None
    starts_pass: bool
    length: int | None
    """Of the rank's loader."""
    micro_batch: MicroBatch | None

    def checksum(self) -> int | None:
        """Of its rows, before a collate function could draw random numbers for them."""
        return digest(self.batch if self.samples is None else pickle.loads(self.samples))


@dataclass(frozen=True, kw_only=True)
class LoaderFacts:
    parts: int
    is_split: bool
    """By rankwise, so that the parts are known to hold different rows."""
    batches_a_step: int


class RecordingCollate:
    """Keeps each batch's rows. It may run in a worker, so they are filed under the batch's checksum."""

    def __init__(self, collate: Callable[[Any], Any], trace: Trace) -> None:
        self._collate, self._trace = collate, trace

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._collate, name)

    def __call__(self, rows: object) -> object:
        samples = None
        with suppress(*PICKLING_ERRORS):  # the batches may still be joined as they are
            samples = dumps(rows) if isinstance(rows, list) else None  # first, since collating may change them
        batch = self._collate(rows)
        self._trace.write(samples_name(batch), samples)
        return batch


def samples_name(batch: object) -> str:
    batch = batch.batch if isinstance(batch, StreamBatch) else batch
    checksum = digest(batch)
    return f"samples-{checksum}" if checksum is not None else f"samples-{os.getpid()}-{id(batch)}"


def record_samples(loader: object, trace: Trace) -> None:
    """Batches from ``default_collate`` can be joined without their rows."""
    is_batched = isinstance(loader, DataLoader) and loader.batch_sampler is not None
    collate = vars(loader)["collate_fn"] if is_batched else default_collate
    if collate is not default_collate and not isinstance(collate, RecordingCollate):
        vars(loader)["collate_fn"] = RecordingCollate(collate, trace)


def batch_name(loader: int, batch: int, part: int) -> str:
    return f"batch-{loader}-{batch}-{part}"


def shapes_in(batch: object) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors_in(batch) if not tensor.is_nested]


class Replay:
    """Stands in for the one process's loader: the ranks' simultaneous batches, joined into ``splits`` batches."""

    def __init__(self, loader: Iterable[Any], trace: Trace, number: int, *, splits: int) -> None:
        self._loader, self._trace, self._number = loader, trace, number
        self.facts: LoaderFacts = trace.read(f"loader-{number}")
        self._parts, self._splits = self.facts.parts, splits
        self.micro_batch: MicroBatch | None = None
        """Under ``global_batch_size``, the latest batch's place in its step."""
        self._next = 0
        self.ran_out = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def _read(self, batch: int, part: int = 0) -> RecordedBatch | None:
        recorded: RecordedBatch | None = self._trace.read(batch_name(self._number, batch, part))
        return recorded

    def __len__(self) -> int:
        """The ranks' length, so that epochs and schedules that depend on it are theirs."""
        first = self._read(0)
        if first is None or first.length is None:
            raise TypeError(f"This {type(self._loader).__name__} has no length.")
        return first.length * self._splits

    def __iter__(self) -> Iterator[Any]:
        while (left_over := self._read(self._next)) is not None and not left_over.starts_pass:
            self._next += 1
        self.ran_out = left_over is None
        for taken in count():
            parts = [each for part in range(self._parts) if (each := self._read(self._next, part)) is not None]
            if len(parts) < self._parts or (taken and parts[0].starts_pass):
                return
            self._next += 1
            if (micro_batch := parts[0].micro_batch) is not None:
                parts = [each for each in parts if each.micro_batch and each.micro_batch.rows]
                self.micro_batch = replace(
                    micro_batch, rows=sum(each.micro_batch.rows for each in parts if each.micro_batch)
                )
            size, collate = -(-len(parts) // self._splits), getattr(self._loader, "collate_fn", None)
            for group in (parts[start : start + size] for start in range(0, len(parts), size)):
                yield join([each.batch for each in group], [each.samples for each in group], collate)

    def batches_done(self) -> int:
        """In the checkpoint that the ranks resumed from."""
        return int(self._trace.read(f"resumed-{self._number}") or 0) * self._splits


class ReplayReader(Reader):
    @property
    def batches_a_step(self) -> int:
        return int(self.loader.facts.batches_a_step)

    def seek(self, positions: list[Position]) -> int:
        return int(self.loader.batches_done())

    def _annotate(self, batch: object, cursor: LoaderCursor) -> object:
        cursor.micro_batch = self.loader.micro_batch
        return batch
