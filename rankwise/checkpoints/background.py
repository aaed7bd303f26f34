"""Writing a sharded checkpoint while training goes on.

The threads never communicate: a collective beside the training step's could pair up with the wrong one, and not every
engine can open a second group. Rank zero learns from storage that the others are done.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress

from torch import Tensor

from rankwise.checkpoints import directory
from rankwise.checkpoints.failures import reported
from rankwise.checkpoints.files import MARKER, Location, PathLike, check_replaceable, publish
from rankwise.collectives import Collective
from rankwise.errors import CheckpointError
from rankwise.rank_zero import log

_LONGEST_POLL_SECONDS = 0.5
_GRACE_SECONDS = 5.0


class BackgroundSave:
    """Constructing it is collective, and starts the writing."""

    def __init__(self, path: PathLike, tensors: dict[str, Tensor], collective: Collective, timeout: float) -> None:
        self.path = path
        self._tensors = tensors
        self._collective = collective
        self._timeout = timeout
        self._cancelled = threading.Event()
        names = ("", "")
        with reported("save", path, collective):
            self.target = Location.of(path)
            if collective.rank == 0:
                names = self._begin()
        folder, self._save = collective.broadcast(names)
        self._root = self.target.parent / folder
        try:
            self._check_shared()
        except CheckpointError:
            self._discard()
            raise
        self._written = _in_thread(self._write)
        self._committed = _in_thread(self._commit) if collective.rank == 0 else self._written
        self._removals: list[Future[None]] = []

    def _begin(self) -> tuple[str, str]:
        target = self.target
        check_replaceable(target)
        target.remove_drafts()
        if (target / MARKER).exists() and not target.is_link:
            root = target
            directory.remove_unused_saves(root)
        elif target.is_local:
            root = target.draft()
        elif target.exists() and not target.is_directory():
            raise CheckpointError("a single file has that name, and remote storage cannot swap it. Choose another.")
        else:
            root = target  # object stores cannot rename a directory
        save = directory.SAVE_PREFIX + secrets.token_hex(4)
        directory.begin(root, save)
        return root.name, save

    def _check_shared(self) -> None:
        with reported("save", self.path, self._collective):
            if not (self._root / self._save / MARKER).exists():
                raise CheckpointError(
                    "this rank does not see the directory that rank 0 made. Save to storage that all ranks share, "
                    "or use checkpoint_format='single'."
                )

    def _write(self) -> None:
        try:
            directory.write_part(directory.part_of(self._root, self._save, self._collective.rank), self._tensors)
        except Exception as error:
            # The exception reaches the training loop only at its next save, which may be hours away.
            log.error("rank %d could not write its part of %s: %s", self._collective.rank, self.path, error)
            raise
        finally:
            self._tensors.clear()

    def _commit(self) -> None:
        self._written.result()
        deadline, pause = time.monotonic() + self._timeout, 0.005
        for rank in range(1, self._collective.size):
            while not (directory.part_of(self._root, self._save, rank) / directory.INDEX).exists():
                if self._cancelled.wait(pause) or time.monotonic() > deadline:
                    raise CheckpointError(f"rank {rank} did not write its part within {self._timeout:g} s.")
                pause = min(1.5 * pause, _LONGEST_POLL_SECONDS)
        directory.commit(self._root, self._save, self._collective.size)
        directory.remove_unused_saves(self._root)
        if self._root != self.target:
            publish(self._root, self.target)

    def then_remove(self, path: PathLike) -> None:
        old = Location.of(path)

        def remove() -> None:
            if self._committed.exception() is None:
                old.remove()

        if self._collective.rank == 0:
            self._removals.append(_in_thread(remove))

    def wait(self) -> None:
        try:
            for stage in (self._written, self._committed):
                with reported("save", self.path, self._collective):
                    stage.result()
        except CheckpointError:
            self._cancelled.set()
            wait([self._committed])
            self._discard()
            raise
        with reported("clean up after", self.path, self._collective):
            for removal in self._removals:
                removal.result()

    def abandon(self) -> None:
        wait([self._written])
        wait([self._committed], _GRACE_SECONDS)
        self._cancelled.set()

    def _discard(self) -> None:
        if self._collective.rank == 0:
            with suppress(OSError):
                if self._root == self.target and (self._root / directory.INDEX).exists():
                    directory.remove_unused_saves(self._root)
                else:
                    self._root.remove()


def _in_thread(work: Callable[[], None]) -> Future[None]:
    """A daemon thread: an executor's would keep a failed job from exiting."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            work()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="rankwise-checkpoint", daemon=True).start()
    return future
