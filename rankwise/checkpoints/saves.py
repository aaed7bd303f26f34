"""What a strategy remembers of its saves: the one that is still under way, and their order."""

from __future__ import annotations

import enum
import secrets
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import nn

from rankwise.checkpoints import layout
from rankwise.checkpoints.files import PathLike
from rankwise.collectives.control import PREEMPTED, Control
from rankwise.diagnostics.activity import operation
from rankwise.errors import CheckpointError
from rankwise.rank_zero import log


class Progress(enum.IntEnum):
    """A save's progress is the greatest of its ranks'."""

    DONE = 0
    WRITING = 1
    FAILED = 2


class Save(Protocol):
    path: PathLike

    def progress(self) -> Progress:
        """Of this rank's part. Never waits or communicates."""

    def then_remove(self, path: PathLike) -> None:
        """Delete an older checkpoint, but only once this one is whole."""

    def wait(self) -> None:
        """Collective: return once the checkpoint is in storage, or raise on every rank."""

    def abandon(self) -> None:
        """The job is failing: give the save its chance, without communicating or raising."""


@dataclass
class Series:
    """The paths in one folder that a plain loop has saved the same things to, newest first."""

    paths: list[str] = field(default_factory=list)
    token: str = field(default_factory=lambda: secrets.token_hex(4))


class Saves:
    def __init__(self) -> None:
        self.under_way: Save | None = None
        self._series: dict[Hashable, Series] = {}
        self._module: weakref.ref[nn.Module] | None = None
        self._latest_time = 0.0
        self._note: Callable[[PathLike], None] | None = None

    def __reduce__(self) -> tuple[type[Saves], tuple[()]]:
        return Saves, ()  # a copy has no part in the save

    def series(self, module: nn.Module, key: Hashable) -> Series:
        """Each new model, such as the next fold's, starts new ones."""
        if self._module is None or self._module() is not module:
            self._module, self._series = weakref.ref(module), {}
        return self._series.setdefault(key, Series())

    @contextmanager
    def noting_paths(self, note: Callable[[PathLike], None] | None) -> Iterator[None]:
        """Have rank zero call ``note`` just before it writes a checkpoint. An error in it is that save's error."""
        self._note = note
        try:
            yield
        finally:
            self._note = None

    def note_path(self, path: PathLike) -> None:
        if self._note is not None:
            self._note(path)

    def next_time(self) -> float:
        """Now, but later than every checkpoint saved or loaded so far: another node's clock may have been ahead."""
        self._latest_time = max(time.time(), self._latest_time + 1e-3)
        return self._latest_time

    def note_loaded(self, checkpoint: object) -> None:
        self._latest_time = max(self._latest_time, layout.time_saved(checkpoint))

    def finish(self, *, failed: bool = False) -> None:
        save, self.under_way = self.under_way, None
        if save is not None and failed:
            save.abandon()
        elif save is not None:
            save.wait()

    def check(self, control: Control) -> None:
        """Collective, after a step: raise if the save under way has failed. Without one it does not communicate."""
        if self.under_way is None:
            return
        progress = torch.tensor([int(self.under_way.progress())], dtype=torch.int32, device="cpu")
        with operation("save progress"):
            control.collective.reduce_(progress, "max")
            if progress.item() != Progress.WRITING and (failure := self._failure(control)):
                raise failure

    @contextmanager
    def next_save(self, control: Control) -> Iterator[None]:
        """Around a save. A failure of the one before makes this one more needed, so it is raised afterwards."""
        failure = self._failure(control)
        yield
        if failure is not None:
            self.finish()
            raise failure

    def _failure(self, control: Control) -> CheckpointError | None:
        try:
            self.finish()
        except CheckpointError as failure:
            if not control.agreed & PREEMPTED:
                return failure
            if control.collective.rank == 0:  # raising would cancel the last save, or the requeue
                log.error("%s The job is stopping, and goes on to its last save.", failure)
        return None


def wait_for_saves(strategy: object) -> None:
    """Return once every checkpoint saved so far is in storage. Call it on every rank.

    ``strategy`` is a rankwise strategy or ``trainer.strategy``. A save that failed raises ``CheckpointError``.
    """
    getattr(getattr(strategy, "core", strategy), "saves", Saves()).finish()
