"""Keeping ranks in step on loaders that each reads by itself, and that may end at different batches."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from rankwise.containers import leaves_in
from rankwise.context import RankContext
from rankwise.data.inspection import is_map_style
from rankwise.data.purpose import Purpose
from rankwise.data.splitting import MicroBatch


@dataclass(kw_only=True, eq=False)
class LoaderCursor:
    """Where a loader stands once a batch is used, however far it has read ahead by then."""

    steps: int = 0
    """Batches since the start of the pass."""
    filler: bool = False
    micro_batch: MicroBatch | None = None
    resumed: bool = False
    """It is where a checkpoint left off, inside a pass."""
    ended: bool = False
    """The pass is over."""
    place: Any = None
    """The reader's own account of what is used up."""
    indices: Any = None
    """The batch's rows in a map-style dataset."""
    used: dict[str, int] | None = None
    """The rows that all ranks together have taken from a split stream."""
    state: Any = None
    """The ``state_dict`` of a stateful loader."""
    following: tuple[Any, LoaderCursor] | None = field(default=None, repr=False)
    """The random state in which the next batch was read, and that batch's cursor."""


CursorBatches = Iterator[tuple[Any, LoaderCursor]]


def until_first_ends(batches: CursorBatches, context: RankContext) -> CursorBatches:
    """End on all ranks when one runs out. Reads a batch ahead, so that the news rides on the step's own exchange."""
    upcoming = next(batches, None)
    ended = context.control.vote(upcoming is None)
    while not ended.result():
        assert upcoming is not None
        current, upcoming = upcoming, next(batches, None)
        ended = context.control.vote(upcoming is None)
        yield current
    finished = context.world.gather_objects(upcoming is None)
    if not all(finished):
        warn_uneven(context, finished.index(True))


def until_last_ends(batches: CursorBatches, context: RankContext) -> CursorBatches:
    """Run to the end on every rank. One that is out of batches repeats its last as a filler."""
    upcoming = next(batches, None)
    stocked = context.world.gather_objects(upcoming is not None)
    if not any(stocked):
        return
    spare = None if upcoming is None else upcoming[0]
    if not all(stocked):
        borrowed = context.world.broadcast(spare, stocked.index(True))
        spare = borrowed if upcoming is None else spare
    cursor = LoaderCursor()
    while True:
        if upcoming is None:
            cursor = replace(cursor, steps=cursor.steps + 1, filler=True)
        else:
            (spare, cursor), upcoming = upcoming, next(batches, None)
        more = context.control.vote(upcoming is not None)
        yield copy.copy(spare) if isinstance(spare, dict | list) else spare, cursor  # a step may pop from its batch
        if not more.result():
            return


def digest(batch: object) -> int | None:
    """A checksum of a batch's numbers and text, or None if it has none that can be read."""

    def is_leaf(leaf: object) -> bool:
        return isinstance(leaf, Tensor | str | bytes | int | float) or hasattr(leaf, "tobytes")

    parts: list[bytes | bytearray] = []
    for leaf in leaves_in(batch, is_leaf):
        if not isinstance(leaf, Tensor):
            parts.append(leaf.tobytes() if hasattr(leaf, "tobytes") else repr(leaf).encode())
        elif leaf.layout is torch.strided and leaf.numel() and not (leaf.is_nested or leaf.is_meta):
            flat = leaf.detach().cpu().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
            parts.append(data := bytearray(flat.nbytes))
            torch.frombuffer(data, dtype=torch.uint8).copy_(flat.view(torch.uint8))
    return zlib.crc32(b"".join(parts)) if parts else None


def warn_identical(context: RankContext, loader: Iterable[Any], purpose: Purpose) -> None:
    options = context.options
    if not is_map_style(loader):
        fix = "Split the stream by rank yourself, or pass shard_streams=True."
    elif not options.use_distributed_sampler:
        fix = "Give it a DistributedSampler, or drop use_distributed_sampler=False."
    else:
        fix = "It chooses its own rows, so split them by rank there."
    if purpose is Purpose.TRAIN or options.use_distributed_sampler:
        name = type(getattr(loader, "dataset", loader)).__name__
        context.warn_once(
            f"Several ranks got an identical first batch from this {name}: they seem to read the same data. {fix}"
        )


def warn_uneven(context: RankContext, shortest: int) -> None:
    context.warn_once(
        f"The ranks have unequal numbers of training batches, and rank {shortest} has the fewest. "
        "All end the epoch with it, so the others' last batches go unused. Split the data evenly to use them.",
        key="uneven",
    )
