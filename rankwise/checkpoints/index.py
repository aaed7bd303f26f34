"""The list of checkpoints that one training run has saved, kept where the job's next attempt finds it.

A job may train several times, in one script or in many. Each run has an index, which the next attempt matches by
command line, model class and order.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
import secrets
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any
from urllib.parse import quote

from rankwise.checkpoints import lineage
from rankwise.checkpoints.files import Location, PathLike, replacing
from rankwise.checkpoints.saves import Series
from rankwise.clusters.base import Layout
from rankwise.rank_zero import rank_zero_warn

FOLDER = ".rankwise"
_KEPT = 20
_PLAIN = "plain"


@dataclass
class Entries:
    origin: dict[str, Any] | None = None
    """The latest attempt that took up this run."""
    token: str = field(default_factory=lambda: secrets.token_hex(4))
    started: float = field(default_factory=time.time)
    checkpoints: list[str] = field(default_factory=list)
    """Where saves were begun, latest first. What each path holds, if anything, only a look at it tells."""
    stopped_at: int | None = None
    """The step at which the run ended itself early."""


class CheckpointIndex:
    """A Trainer's. Used on rank zero only."""

    def __init__(self, root: PathLike, layout: Layout, model: str) -> None:
        """Take up the first run of an earlier attempt that this attempt has not yet, or else start a new one."""
        key = hashlib.sha256(ascii([sys.argv, model]).encode()).hexdigest()[:16]
        folder = _folder(Location.of(root), layout)
        earlier = _of_earlier_attempts(folder, key, layout)
        self.entries = min(earlier, key=lambda entries: entries.started, default=Entries())
        self.entries.origin = lineage.origin(layout)
        self.preemption_path = preemption_path(root, self.entries.token)
        """One file a run, which each later preemption replaces."""
        self._root, self._layout = Location.of(root), layout
        self._file = folder / f"{key}-{self.entries.token}.json"
        self.earlier_paths = self._paths() if earlier else []
        self._findable = set(self.earlier_paths)
        self._write()

    def _paths(self) -> list[str]:
        return list(dict.fromkeys([*self.entries.checkpoints, lasting_name(self.preemption_path)]))

    def note_checkpoint(self, path: PathLike) -> None:
        """Call it before the save, since a kill may come right after. Raises if the disk is full for both."""
        self.entries.checkpoints = _with_newest(path, self.entries.checkpoints)
        is_beside = Location.of(path).path.startswith(f"{self._root.path}/")
        self._write(required=is_beside and lasting_name(path) not in self._findable)

    def note_stop(self, step: int) -> None:
        self.entries.stopped_at = step
        self._write()

    def _write(self, *, required: bool = False) -> None:
        if _write(self._file, self.entries, self._layout, required=required):
            self._findable = set(self._paths())


def preemption_path(root: PathLike, token: str) -> str:
    return os.path.join(root, f"preempted-{token}.ckpt")


def note_in_series(series: Series, path: PathLike, layout: Layout) -> None:
    """On rank zero, before a plain loop's save. The list stands beside the checkpoints, once there is a second."""
    paths = _with_newest(path, series.paths)
    if len(paths) > 1:
        file = _folder(Location.of(path).parent, layout) / f"{_PLAIN}-{series.token}.json"
        entries = Entries(lineage.origin(layout), series.token, checkpoints=paths)
        _write(file, entries, layout, required=paths[0] not in series.paths)
    series.paths = paths


def series_with(path: PathLike, layout: Layout) -> list[str]:
    """On rank zero: the paths of the series in which an earlier attempt last saved to ``path``, if any."""
    earlier = _of_earlier_attempts(_folder(Location.of(path).parent, layout), _PLAIN, layout)
    having = [entries for entries in earlier if lasting_name(path) in entries.checkpoints]
    return max(having, key=lambda entries: entries.started, default=Entries()).checkpoints


def lasting_name(path: PathLike) -> str:
    """One that does not depend on the working directory."""
    location = Location.of(path)
    return location.path if location.is_local else str(path)


def _with_newest(path: PathLike, listed: list[str]) -> list[str]:
    listed = list(dict.fromkeys([lasting_name(path), *listed]))
    if len(listed) > _KEPT:  # saves that failed must not push out the last that did not
        with suppress(OSError):
            listed[2:] = [old for old in listed[2:] if Location.of(old).exists()]  # the second may still be under way
    return listed[:_KEPT]


def _folder(root: Location, layout: Layout) -> Location:
    return root / FOLDER / quote(layout.job_id or "torchrun", safe="")


def _write(file: Location, entries: Entries, layout: Layout, *, required: bool) -> bool:
    try:
        file.parent.make_directory()
        file.parent.remove_abandoned_drafts(layout)
        with replacing(file, layout) as stream:
            stream.write(json.dumps(asdict(entries)).encode())
    except OSError as error:
        if required and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise  # or else a checkpoint that no restart finds could take the place of one that it would
        rank_zero_warn(
            f"If this job is restarted, it may not find its checkpoints: {file.parent.path} cannot be written "
            f"({error.strerror or error}). Free some space there or, in a Trainer, pass another default_root_dir."
        )
        return False
    return True


def _of_earlier_attempts(folder: Location, key: str, layout: Layout) -> list[Entries]:
    names = []
    with suppress(PermissionError):  # then no attempt could write there either
        names = [name for name in folder.names() if name.startswith(key)]
    found = []
    for name in names:
        try:
            with suppress(FileNotFoundError), (folder / name).open("rb") as stream:
                entries = Entries(**json.load(stream))
                if lineage.descends(layout, entries.origin):
                    found.append(entries)
        except (ValueError, TypeError, KeyError):
            rank_zero_warn(f"{(folder / name).path} is damaged, so this job cannot find the checkpoints that it lists.")
    return found
