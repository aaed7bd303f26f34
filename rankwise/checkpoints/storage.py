"""Saving and loading in either format, for both loops."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rankwise.checkpoints import layout, single
from rankwise.checkpoints.deferred import fetch_all, rewrite
from rankwise.checkpoints.failures import reported
from rankwise.checkpoints.files import MARKER, Location, PathLike
from rankwise.checkpoints.lineage import origin
from rankwise.checkpoints.saves import Saves
from rankwise.checkpoints.snapshot import Snapshot
from rankwise.context import RankContext
from rankwise.errors import CheckpointError


def is_sharded(context: RankContext) -> bool:
    return context.options.checkpoint_format == "sharded"


def complete(context: RankContext, checkpoint: dict[str, Any]) -> None:
    """Add the format version and the origin, and leave nothing that only torch-xla could load."""
    ours = checkpoint.setdefault(layout.OURS, {})
    ours["version"] = layout.FORMAT_VERSION
    if (job := origin(context.layout)) is not None:
        ours["origin"] = job
    checkpoint.update(rewrite(_off_xla, checkpoint))


def _off_xla(_: str, leaf: Any) -> Any:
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
                single.write(checkpoint, Location.of(path))
        return
    if collective.size == 1 and context.rank != 0:  # after a spawn, the caller on a further node
        return
    from rankwise.checkpoints.background import BackgroundSave  # torch.distributed.checkpoint is slow to import

    tensors = (snapshot or Snapshot(collective)).seal(checkpoint, path)
    saves.under_way = BackgroundSave(path, tensors, collective, context.options.timeout)
    if not overlap:  # no training to overlap with, and nothing that would wait for it before the exit
        saves.finish()


def read(path: PathLike, *, weights_only: bool | None) -> Any:
    """The content of a checkpoint of either format. A sharded one's large tensors are ``Deferred``."""
    source = Location.of(path)
    if source.is_directory() and (source / MARKER).exists():
        from rankwise.checkpoints import directory

        return directory.read(source, weights_only=weights_only)
    return single.read(source, weights_only=weights_only)


def read_origin(path: PathLike, *, weights_only: bool = True) -> dict[str, Any] | None:
    """Which job wrote the checkpoint. None if there is no such checkpoint, or it does not say. Never communicates."""
    with reported("load", path):
        source = Location.of(path)
        if not source.exists():
            return None
        checkpoint = (
            read(path, weights_only=weights_only) if source.is_directory() else single.peek(source, weights_only)
        )
        layout.check(checkpoint, None)
        job: dict[str, Any] | None = checkpoint.get(layout.OURS, {}).get("origin")
        return job


def remove(path: PathLike) -> None:
    """Delete a checkpoint of either format, if it exists."""
    with reported("remove", path):
        Location.of(path).remove()


def consolidate(source: PathLike, target: PathLike, *, weights_only: bool = True) -> None:
    """Write the single file that holds what the sharded checkpoint ``source`` holds."""
    with reported("load", source):
        folder = Location.of(source)
        if folder.exists() and not folder.is_directory():
            raise CheckpointError("it is a single file already. Pass a sharded checkpoint's directory.")
        checkpoint = read(source, weights_only=weights_only)
        layout.check(checkpoint, layout.OURS)
        checkpoint = fetch_all(checkpoint)
    with reported("save", target):
        file = Location.of(target)
        if file.is_directory():
            raise CheckpointError("that is a directory. Pass the name of the file to write.")
        single.write(checkpoint, file)
