"""Writing a sharded checkpoint while training goes on.

The threads never communicate: a collective beside the training step's could pair up with the wrong one, and not every
engine can open a second group. Rank zero learns from storage that the others are done.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from torch import Tensor

from rankwise.checkpoints import directory, drafts
from rankwise.checkpoints.failures import reported
from rankwise.checkpoints.files import INDEX, Location, PathLike
from rankwise.checkpoints.saves import Progress
from rankwise.context import RankContext
from rankwise.errors import CheckpointError
from rankwise.rank_zero import log

_LONGEST_POLL_SECONDS = 0.5
_GRACE_SECONDS = 5.0


class BackgroundSave:
    """Constructing it is collective, and starts the writing."""

    def __init__(self, path: PathLike, tensors: dict[str, Tensor], context: RankContext) -> None:
        self.path = path
        self._tensors = tensors
        self._collective = collective = context.world
        self._timeout = context.options.timeout
        self._cancelled = threading.Event()
        token = collective.broadcast(drafts.new_token(context.layout))
        with reported("save", path):
            self._draft = directory.DirectoryDraft(Location.of(path), token, context.layout)
        try:
            with reported("save", path, collective):
                if collective.rank == 0:
                    self._draft.begin()
            self._check_shared()
        except CheckpointError:
            self._discard()
            raise
        self._written = _in_thread(self._write)
        self._committed = _in_thread(self._commit) if collective.rank == 0 else self._written
        self._removals: list[Future[None]] = []

    def _check_shared(self) -> None:
        with reported("save", self.path, self._collective):
            if not self._draft.claim.exists():
                raise CheckpointError(
                    "this rank does not see the directory that rank 0 made. Save to storage that all ranks share, "
                    "or use checkpoint_format='single'."
                )

    def _write(self) -> None:
        try:
            directory.write_part(self._draft.part(self._collective.rank), self._tensors, self._draft.layout)
        finally:
            self._tensors.clear()

    def _commit(self) -> None:
        self._written.result()
        waited, pause = 0.0, 0.005  # not by the clock, which runs on while the job is suspended
        for rank in range(1, self._collective.size):
            while not (self._draft.part(rank) / INDEX).exists():
                if self._cancelled.wait(pause) or waited > self._timeout:
                    raise CheckpointError(f"rank {rank} did not write its part within {self._timeout:g} s.")
                waited, pause = waited + pause, min(1.5 * pause, _LONGEST_POLL_SECONDS)
        self._draft.commit(self._collective.size)

    def progress(self) -> Progress:
        return max(
            Progress.WRITING if not stage.done() else Progress.FAILED if stage.exception() else Progress.DONE
            for stage in (self._written, self._committed, *self._removals)
        )

    def then_remove(self, path: PathLike) -> None:
        old = Location.of(path)

        def once_whole() -> None:
            if self._committed.exception() is None:
                directory.remove(old, self._draft.layout)

        if self._collective.rank == 0:
            self._removals.append(_in_thread(once_whole))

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
        wait([self._committed, *self._removals], _GRACE_SECONDS)
        self._cancelled.set()
        for stage in (self._written, self._committed):
            if stage.done() and (error := stage.exception()):
                log.error("Rank %d could not save %s: %s", self._collective.rank, self.path, error)
                break

    def _discard(self) -> None:
        if self._collective.rank == 0:
            self._draft.discard()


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
