"""The list of checkpoints that one training run has saved, kept where the job's next attempt finds it.

A job may train several times, in one script or in many. Each run has an index, which the next attempt matches by
command line, model class and order.
"""

from __future__ import annotations

import hashlib
import json
import secrets
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any
from urllib.parse import quote

from rankwise.checkpoints import lineage
from rankwise.checkpoints.files import Location, PathLike, replacing
from rankwise.checkpoints.storage import read_origin
from rankwise.clusters.base import Layout
from rankwise.collectives.base import Collective
from rankwise.errors import CheckpointError
from rankwise.rank_zero import rank_zero_warn

FOLDER = ".rankwise"
_KEPT = 20


@dataclass
class Entries:
    origin: dict[str, Any] | None = None
    """The latest attempt that took up this run."""
    token: str = field(default_factory=lambda: secrets.token_hex(4))
    started: float = field(default_factory=time.time)
    checkpoints: list[str] = field(default_factory=list)
    """Newest first."""
    stopped_at: int | None = None
    """The step at which the run ended itself early."""


class CheckpointIndex:
    """Used on rank zero only."""

    def __init__(self, root: PathLike, layout: Layout, model: str) -> None:
        """Take up the first run of an earlier attempt that this attempt has not yet, or else start a new one."""
        key = hashlib.sha256(ascii([sys.argv, model]).encode()).hexdigest()[:16]
        folder = Location.of(root) / FOLDER / quote(layout.job_id or "torchrun", safe="")
        earlier = [entries for entries in _read_all(folder, key) if lineage.descends(layout, entries.origin)]
        self.entries = min(earlier, key=lambda entries: entries.started, default=Entries())
        self.entries.origin = lineage.origin(layout)
        self._file = folder / f"{key}-{self.entries.token}.json"
        self._write()

    def existing(self) -> list[str]:
        return [path for path in self.entries.checkpoints if Location.of(path).exists()]

    def note_checkpoint(self, path: PathLike) -> None:
        location = Location.of(path)
        newest = location.path if location.is_local else str(path)
        self.entries.checkpoints = [newest, *(old for old in self.entries.checkpoints if old != newest)][:_KEPT]
        self._write()

    def note_stop(self, step: int) -> None:
        self.entries.stopped_at = step
        self._write()

    def _write(self) -> None:
        try:
            with replacing(self._file) as stream:
                stream.write(json.dumps(asdict(self.entries)).encode())
        except OSError as error:
            rank_zero_warn(
                f"If this job is restarted, it may not find its checkpoints: {self._file.parent.path} cannot be "
                f"written ({error.strerror or error}). Pass a default_root_dir that can."
            )


def is_own_checkpoint(path: PathLike, layout: Layout, collective: Collective, *, weights_only: bool = True) -> bool:
    """Collective: whether an earlier attempt of this job wrote what ``path`` holds now."""
    if not lineage.can_restart(layout):
        return False
    is_own, trouble = False, None
    if collective.rank == 0:
        try:
            is_own = lineage.descends(layout, read_origin(path, weights_only=weights_only))
        except CheckpointError as error:
            trouble = str(error) if layout.requeues or layout.attempt else None  # else it is some other job's file
    is_own, trouble = collective.broadcast((is_own, trouble))
    if trouble is not None:
        raise CheckpointError(trouble)
    return is_own


def _read_all(folder: Location, key: str) -> list[Entries]:
    found = []
    for name in folder.names() if folder.is_directory() else ():
        if name.startswith(key):
            with suppress(FileNotFoundError, ValueError, TypeError), (folder / name).open("rb") as stream:
                found.append(Entries(**json.load(stream)))
    return found
