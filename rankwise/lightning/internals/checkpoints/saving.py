"""Where Lightning's saving assumes one finished file."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from rankwise.checkpoints import storage
from rankwise.checkpoints.failures import reported
from rankwise.checkpoints.files import PathLike
from rankwise.checkpoints.saves import Progress, Saves
from rankwise.collectives import Collective
from rankwise.diagnostics.activity import operation
from rankwise.lightning.internals.engine_view import EngineView
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import LightningModule, Trainer


class Files(Protocol):
    """What the adjustments need of the Trainer's checkpoints."""

    def loading(self, path: PathLike | None) -> AbstractContextManager[None]: ...

    def load_weights(self, module: LightningModule, checkpoint: Mapping[str, Any], strict: bool) -> None: ...

    def peek(self, path: PathLike, weights_only: bool | None) -> object: ...

    def snapshotting(self) -> AbstractContextManager[None]: ...


def keep_state_spread(trainer: Trainer, files: Files) -> None:
    """For the sharded format. It replaces ``trainer.save_checkpoint``, so call it before anything wraps that."""
    if not isinstance(vars(trainer).get("save_checkpoint"), _ShardedSave):
        # It stays after the call: the optimizer state is still spread over the ranks then.
        vars(trainer)["save_checkpoint"] = _ShardedSave(trainer, files)


def install(trainer: Trainer, namespace: Namespace, engine: EngineView, files: Files, patches: Patches) -> None:
    patches.around(trainer, "save_checkpoint", _as_one_operation)

    def resume_start(
        start: Callable[..., None], checkpoint_path: PathLike | None = None, *args: Any, **kwargs: Any
    ) -> None:
        # Lightning loads under a process-wide lock. Ranks may be threads, so they must not wait for each other in it.
        with files.loading(checkpoint_path):
            start(checkpoint_path, *args, **kwargs)

    patches.around(trainer._checkpoint_connector, "resume_start", resume_start)
    if not storage.is_sharded(engine.context):
        return

    def attach_model_callbacks(attach: Callable[[], None]) -> None:
        attach()
        for callback in trainer.callbacks:
            if isinstance(callback, namespace.module("callbacks").ModelCheckpoint):
                patches.around(callback, "file_exists", partial(_exists_or_is_under_way, engine.saves))
                patches.around(callback, "_link_checkpoint", partial(_link_when_whole, engine.saves))

    patches.around(trainer._callback_connector, "_attach_model_callbacks", attach_model_callbacks)


def _as_one_operation(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """So that a save on one rank alone is reported as such, and pairs up with no other collective."""
    with operation("save_checkpoint", sealed=True):
        return save(*args, **kwargs)


@dataclass(eq=False, repr=False)
class _ShardedSave:
    """``trainer.save_checkpoint``. Whoever else asks the strategy for its state gets real tensors."""

    trainer: Trainer
    files: Files

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.files.snapshotting():
            return type(self.trainer).save_checkpoint(self.trainer, *args, **kwargs)


def _exists_or_is_under_way(saves: Saves, exists: Callable[..., bool], filepath: str, trainer: Trainer) -> bool:
    """Or else ModelCheckpoint would hand out a name twice."""
    save = saves.under_way
    return exists(filepath, trainer) or (save is not None and str(save.path) == str(filepath))


def _link_when_whole(saves: Saves, link: Callable[..., None], trainer: Trainer, *paths: str) -> None:
    saves.finish()
    link(trainer, *paths)


def complete_wrapper(namespace: Namespace, io: object) -> None:
    """Give ``AsyncCheckpointIO()`` and its like something to wrap, as Lightning's strategies do."""
    if isinstance(io, namespace.module("plugins.io.wrapper")._WrappingCheckpointIO):
        io.checkpoint_io = namespace.module("plugins").TorchCheckpointIO()  # the setter keeps one that is there


@dataclass
class PluginSave:
    """A save that Lightning's ``AsyncCheckpointIO`` has queued on its one thread."""

    io: Any
    path: PathLike
    collective: Collective
    _removals: list[Future[None]] = field(default_factory=list)

    def __post_init__(self) -> None:
        is_queued = self.collective.rank == 0 and self.io._executor is not None
        self._written: Future[None] | None = self.io._executor.submit(lambda: None) if is_queued else None

    def progress(self) -> Progress:
        is_writing = self._written is not None and not self._written.done()
        return Progress.FAILED if self.io._error is not None else Progress.WRITING if is_writing else Progress.DONE

    def then_remove(self, path: PathLike) -> None:
        def remove() -> None:
            if self.io._error is None:
                self.io.remove_checkpoint(path)

        if self.collective.rank == 0:
            self._removals.append(self.io._executor.submit(remove))

    def wait(self) -> None:
        with reported("save", self.path, self.collective):
            self._drain()

    def abandon(self) -> None:
        with suppress(Exception):
            self._drain()

    def _drain(self) -> None:
        if self.collective.rank == 0 and self.io._executor is not None:
            self.io._executor.submit(lambda: None).result()
            error, self.io._error = self.io._error, None
            if error is not None:
                raise error
            for removal in self._removals:
                removal.result()
