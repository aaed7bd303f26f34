"""Saving and loading in either format, for both loops.

The sharded format's modules are imported on use, because torch.distributed.checkpoint is slow to import.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rankwise.checkpoints import layout, single
from rankwise.checkpoints.deferred import rewrite
from rankwise.checkpoints.failures import DamagedCheckpointError, reported
from rankwise.checkpoints.files import MARKER, Location, PathLike, is_checkpoint_directory
from rankwise.checkpoints.lineage import origin
from rankwise.checkpoints.saves import Saves
from rankwise.checkpoints.snapshot import Snapshot
from rankwise.clusters.base import Layout
from rankwise.collectives import Collective
from rankwise.context import RankContext
from rankwise.errors import CheckpointError
from rankwise.plan import Plan

if TYPE_CHECKING:
    from rankwise.checkpoints.directory_reader import DirectoryReader


def is_sharded(context: RankContext) -> bool:
    return context.options.checkpoint_format == "sharded"


def complete(context: RankContext, plan: Plan, saves: Saves, checkpoint: dict[str, Any]) -> None:
    """Add the format version and what wrote it, and leave nothing that only torch-xla could load."""
    ours = checkpoint.setdefault(layout.OURS, {})
    ours["version"] = layout.FORMAT_VERSION
    ours["writer"] = {
        "time": saves.next_time(),
        "rankwise": sys.modules["rankwise"].__version__,  # importing the package here would make a circle
        "torch": str(torch.__version__),
        "strategy": plan.strategy,
        "world_size": plan.world_size,
        "precision": plan.precision,
    }
    if (job := origin(context.layout)) is not None:
        ours["origin"] = job
    checkpoint.update(rewrite(_off_xla, checkpoint))


def _off_xla(_: str, leaf: object) -> object:
    return leaf.cpu() if type(leaf) is Tensor and leaf.device.type == "xla" else leaf


def save(
    context: RankContext,
    saves: Saves,
    checkpoint: dict[str, Any],
    path: PathLike,
    snapshot: Snapshot | None = None,
    *,
    overlap: bool,
) -> None:
    """Collective: write rank zero's ``checkpoint``, whose large tensors may be in other ranks' ``snapshot``."""
    saves.finish()
    collective = context.world
    if not is_sharded(context):
        with reported("save", path, collective):
            if context.rank == 0:
                saves.note_path(path)
                single.write(checkpoint, Location.of(path), context.layout)
        return
    if collective.size == 1 and context.rank != 0:  # after a spawn, the caller on a further node
        return
    from rankwise.checkpoints.background import BackgroundSave

    tensors = (snapshot or Snapshot(collective)).seal(checkpoint, path)
    with reported("save", path, collective):
        if collective.rank == 0:
            saves.note_path(path)
    saves.under_way = BackgroundSave(path, tensors, context)
    if not overlap:  # no training to overlap with, and nothing that would wait for it before the exit
        saves.finish()


@dataclass(frozen=True)
class Loaded:
    checkpoint: Any
    """A sharded one's large tensors are ``Deferred``, and are checked as they are fetched."""
    identity: str | None = None
    """A digest of its checksums, where it has any."""


def _reader_if_sharded(path: PathLike) -> DirectoryReader | None:
    source = Location.of(path)
    if not source.is_directory():
        return None
    if (source / MARKER).exists() or (not source.is_local and is_checkpoint_directory(source.names())):
        from rankwise.checkpoints.directory_reader import DirectoryReader

        return DirectoryReader(source)
    return None


def read(path: PathLike, *, weights_only: bool | None, mapped: bool = False) -> Loaded:
    """With ``mapped``, a single file's weights and optimizer state stay in files, for a caller that copies parts."""
    if reader := _reader_if_sharded(path):
        return Loaded(reader.read(weights_only=weights_only), reader.identity)
    return Loaded(*single.read(Location.of(path), weights_only=weights_only, mapped=mapped))


def peek(path: PathLike, *, weights_only: bool | None) -> Any:
    """The checkpoint with its tensors' shapes, but without their values."""
    if reader := _reader_if_sharded(path):
        return reader.read(weights_only=weights_only, device="meta")
    return single.peek(Location.of(path), weights_only=weights_only)


def verify(path: PathLike, *, weights_only: bool | None) -> list[str] | None:
    """What is damaged, found in bounded memory. None if it has no checksums."""
    reader = _reader_if_sharded(path)
    return reader.verify() if reader else single.verify(Location.of(path), weights_only=weights_only)


def check_before_loading(path: PathLike, collective: Collective) -> None:
    """Collective: raise now what a sharded checkpoint would raise half-way into the model. A single file never does."""
    with reported("load", path, collective):
        if (reader := _reader_if_sharded(path)) and (damaged := reader.verify(collective.rank, collective.size)):
            raise DamagedCheckpointError(single.describe_damage(damaged))


def confirm_same(path: PathLike | None, loaded: Loaded | None, collective: Collective) -> None:
    """Collective: raise unless all ranks have read the same checkpoint, under whatever path, or all none."""
    if collective.size == 1 or not collective.is_open:
        return
    mine: tuple[object, str] = (None, "no checkpoint")
    if loaded is not None:
        checkpoint = loaded.checkpoint
        step = next((checkpoint[key] for key in ("global_step", "step") if type(checkpoint.get(key)) is int), None)
        saved = layout.time_saved(checkpoint)
        facts = [] if step is None else [f"step {step}"]
        facts += [f"saved {layout.format_time(saved)}"] if saved else []
        facts += [f"checksum {loaded.identity}"] if loaded.identity else []
        mine = ((loaded.identity, step, saved), f"{str(path)!r} ({', '.join(facts)})")
    (first, first_text), *others = collective.gather_objects(mine)
    for rank, (other, text) in enumerate(others, start=1):
        if other != first:
            raise CheckpointError(
                f"The ranks read different checkpoints: rank 0 read {first_text}, and rank {rank} read {text}. "
                "Load from storage that all nodes share, or copy the same checkpoint to every node."
            )


def remove(path: PathLike, job: Layout | None = None) -> None:
    """Delete a checkpoint of either format, if it exists."""
    with reported("remove", path):
        if (location := Location.of(path)).is_directory():
            from rankwise.checkpoints import directory

            directory.remove(location, job)
        else:
            location.remove()


def remove_unfinished(path: PathLike, job: Layout) -> None:
    """Delete what this job's killed save left under the checkpoint's name, which ModelCheckpoint would take as used."""
    from rankwise.checkpoints import directory

    directory.remove_unused_saves(Location.of(path), job)
