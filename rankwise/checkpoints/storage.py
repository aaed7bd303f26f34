"""Saving and loading in either format, for both loops."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from rankwise.checkpoints import layout, single
from rankwise.checkpoints.deferred import fetch_all, rewrite
from rankwise.checkpoints.failures import reported
from rankwise.checkpoints.files import MARKER, Location, PathLike
from rankwise.checkpoints.saves import under_way, wait_for_saves
from rankwise.checkpoints.snapshot import Snapshot
from rankwise.errors import CheckpointError
from rankwise.health.lineage import origin

if TYPE_CHECKING:
    from rankwise.strategies.engine import Engine


def is_sharded(strategy: Engine) -> bool:
    return strategy.plan.options.checkpoint_format == "sharded"


def complete(strategy: Engine, checkpoint: dict[str, Any]) -> None:
    """Add the format version and the origin, and leave nothing that only torch-xla could load."""
    ours = checkpoint.setdefault(layout.OURS, {})
    ours["version"] = layout.FORMAT_VERSION
    if (job := origin(strategy.plan.layout)) is not None:
        ours["origin"] = job
    checkpoint.update(rewrite(_off_xla, checkpoint))


def _off_xla(_: str, leaf: Any) -> Any:
    return leaf.cpu() if type(leaf) is Tensor and leaf.device.type == "xla" else leaf


def save(strategy: Engine, checkpoint: dict[str, Any], path: PathLike, snapshot: Snapshot | None = None) -> None:
    """Collective: write rank zero's ``checkpoint``, whose large tensors may be dealt out in ``snapshot``."""
    wait_for_saves(strategy)
    collective = strategy.collective
    if not is_sharded(strategy):
        with reported("save", path, collective):
            if strategy.is_rank_zero:
                single.write(checkpoint, Location.of(path))
        return
    if collective.size == 1 and not strategy.is_rank_zero:  # after a spawn, the caller on a further node
        return
    from rankwise.checkpoints.background import BackgroundSave  # torch.distributed.checkpoint is slow to import

    tensors = (snapshot or Snapshot(collective)).seal(checkpoint, path)
    under_way[strategy] = BackgroundSave(path, tensors, collective, strategy.plan.options.timeout)
    if not strategy.attached:  # no training to overlap with, and nothing that would wait for it before the exit
        wait_for_saves(strategy)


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
