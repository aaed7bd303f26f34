"""Saving and loading Lightning checkpoints through any strategy."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from rankwise.checkpoints import layout, single, storage
from rankwise.checkpoints.failures import MissingCheckpointError, reported
from rankwise.checkpoints.files import Location, PathLike
from rankwise.checkpoints.restoring import Restorer
from rankwise.checkpoints.snapshot import Snapshot
from rankwise.checkpoints.state import TrainingState
from rankwise.diagnostics.activity import operation
from rankwise.errors import CheckpointError, ConfigurationError, RankFailedError
from rankwise.lightning.internals.checkpoints import saving
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.stock_types import CheckpointIO, LightningModule
from rankwise.rank_zero import log, rank_zero_warn
from rankwise.strategies import Strategy
from rankwise.strategies.stand_ins import put_whole_weights


class CheckpointFiles:
    """What a Trainer and a Fabric share: the ``CheckpointIO``, and the choice between it and our own storage."""

    def __init__(self, core: Strategy, namespace: Namespace, io: CheckpointIO | None = None) -> None:
        self._core = core
        self._namespace = namespace
        self.io: Any = self._plugins.TorchCheckpointIO()
        if io is not None:
            self.use(io)

    @property
    def _plugins(self) -> Any:
        return self._namespace.module("plugins")

    def use(self, io: CheckpointIO) -> None:
        if storage.is_sharded(self._core.context) and type(io) is not self._plugins.TorchCheckpointIO:
            raise ConfigurationError(
                f"checkpoint_format='sharded' has every rank write a part, but the plugin {type(io).__name__} takes "
                "whole checkpoints. Drop the format, or the plugin: sharded saves take URLs, and a Trainer's are "
                "asynchronous."
            )
        self.io = io

    @property
    def _io_is_users(self) -> bool:
        """Lightning's default is not used: it holds the file in memory twice, and does not sync it."""
        return type(self.io) is not self._plugins.TorchCheckpointIO

    def _check_options(self, storage_options: object) -> None:
        if storage_options is not None and not self._io_is_users:
            raise ConfigurationError(
                f"storage_options={storage_options!r} is for a CheckpointIO plugin, and this {self._namespace.serves} "
                "has none. Add one, or configure the file system through fsspec."
            )

    def _save_with_plugin(self, checkpoint: dict[str, Any], path: PathLike, storage_options: object) -> None:
        with reported("save", path, self._core.collective):
            if self._core.is_rank_zero:
                self._core.saves.note_path(path)
                self.io.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def _trusts_files(self, weights_only: bool | None) -> bool:
        """Lightning 2.5 and its plugins unpickle everything, and have no argument to say otherwise."""
        return weights_only is None and "weights_only" not in inspect.signature(self.io.load_checkpoint).parameters

    def _load_with_plugin(self, path: PathLike, weights_only: bool | None) -> object:
        options = {} if self._trusts_files(weights_only) else {"weights_only": weights_only}
        try:
            return self.io.load_checkpoint(path, **options)
        except FileNotFoundError as error:
            raise MissingCheckpointError(str(error)) from error


class Checkpoints(CheckpointFiles):
    def __init__(self, core: Strategy, namespace: Namespace, io: CheckpointIO | None) -> None:
        super().__init__(core, namespace, io)
        self.from_ranks: dict[str, Any] = {}
        """After a spawn or fork: the optimizer and scheduler states of the ranks, which this process has none of."""
        self._fitted: tuple[TrainingState, list[Optimizer]] | None = None
        self._snapshot: Snapshot | None = None
        self._source: Any = None
        self._is_loading = False
        self._loaded: storage.Loaded | None = None
        self._awaits_setup = False
        self._deferred_weights: tuple[Mapping[str, Any], bool] | None = None
        self._state_is_lost = False

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | ({"_fitted": None} if self._core.attached else {})  # as the engine's copy has no state

    def use(self, io: CheckpointIO) -> None:
        super().use(io)
        saving.complete_wrapper(self._namespace, io)

    # One of the Trainer's calls.

    @contextmanager
    def during_call(self) -> Iterator[None]:
        core = self._core
        if core.optimizers:  # a validate, test or predict is about to replace the state that can read them
            self._fitted = (core.state, core.optimizers)
        self._awaits_setup, self._state_is_lost = True, False
        try:
            yield
        finally:
            self._awaits_setup, self._deferred_weights = False, None
            self._state_is_lost = core.attached and core.needs.partitions_state and core.world_size > 1

    def after_setup(self) -> None:
        self._awaits_setup = False
        if self._core.workload.training:
            self._fitted = None
        if self._deferred_weights is not None:
            (weights, strict), self._deferred_weights = self._deferred_weights, None
            self._restorer(self._core.state).weights(weights, strict=strict)

    def before_release(self, *, failed: bool) -> None:
        self._core.saves.finish(failed=failed)
        if self._io_is_users:
            self.io.teardown()

    # Saving.

    @contextmanager
    def snapshotting(self) -> Iterator[None]:
        """While Lightning builds a checkpoint: give it stand-ins, and leave the tensors spread over the ranks."""
        with self._core.saves.next_save(self._core.context.control):  # before the next copy of the state is made
            self._snapshot = Snapshot(self._core.collective)
            try:
                yield
            finally:
                self._snapshot = None

    def weights(self, module: LightningModule) -> dict[str, Any]:
        core = self._core
        if self._state_is_lost:
            return {}
        state = core.state if core.attached else core.released_state(module)
        return self._snapshot.weights(state) if self._snapshot else state.weights(keep=core.is_rank_zero)

    def optimizer_state(self, module: LightningModule, optimizer: Optimizer) -> dict[str, Any]:
        if self._state_is_lost:
            return {}
        state = self._state_of(module, optimizer)
        if self._snapshot:
            return self._snapshot.optimizer_state(state, optimizer)
        return state.optimizer_state(optimizer, keep=self._core.is_rank_zero)

    def _state_of(self, module: LightningModule, optimizer: Optimizer) -> TrainingState:
        if any(optimizer is own for own in self._core.optimizers):
            return self._core.state
        if self._fitted is not None and any(optimizer is own for own in self._fitted[1]):
            return self._fitted[0]
        return TrainingState(module)  # one that a callback put in the Trainer's list

    def save(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: object, *, has_optimizers: bool
    ) -> None:
        core = self._core
        if self._refuses(path):
            return
        if layout.OPTIMIZERS in checkpoint and not has_optimizers:
            checkpoint.update(self.from_ranks)
        position = core.feed.after_fit  # during a fit, the loop adds its own
        if (
            layout.OPTIMIZERS in checkpoint
            and position
            and position["trainer"]["step"] == checkpoint.get("global_step")
        ):
            checkpoint.setdefault(layout.OURS, {}).setdefault("data", position)
        if core.attached:
            put_whole_weights(checkpoint, core.state, core.collective)
        storage.complete(core.context, core.plan, core.saves, checkpoint)
        self._check_options(storage_options)
        if not self._io_is_users:
            storage.save(core.context, core.saves, checkpoint, path, self._snapshot, overlap=core.attached)
            return
        self._save_with_plugin(checkpoint, path, storage_options)
        if isinstance(self.io, self._plugins.AsyncCheckpointIO):
            core.saves.under_way = saving.PluginSave(self.io, path, core.collective)

    def _refuses(self, path: PathLike) -> bool:
        """After a failure, never let shards or a caller's untrained weights take a checkpoint's name."""
        core, handling = self._core, sys.exc_info()[1]
        if self._state_is_lost:
            cause = f"strategy={core.plan.strategy!r} spreads the state over ranks that may be gone"
        elif isinstance(handling, RankFailedError | KeyboardInterrupt) and not (
            core.joined or core.make_launcher().caller_is_rank
        ):
            cause = "the ranks have ended without sending this process their state"
        else:
            return False
        message = f"Did not save {str(path)!r} after the failure: {cause}. Save as you go, with ModelCheckpoint."
        if handling is None:
            raise CheckpointError(message)
        log.warning("%s", message)  # in an on_exception hook, an error would hide the failure itself
        return True

    def remove(self, path: PathLike) -> None:
        core = self._core
        if (save := core.saves.under_way) is not None:
            save.then_remove(path)
        elif core.is_rank_zero and self._io_is_users:
            self.io.remove_checkpoint(path)
        elif core.is_rank_zero:
            storage.remove(path, core.context.layout)

    # Loading.

    @contextmanager
    def loading(self, path: PathLike | None) -> Iterator[None]:
        """The ranks agree on the outcome when the outermost of these ends, even if some have found no path."""
        if self._is_loading:
            yield
            return
        core = self._core
        core.saves.finish()
        self._is_loading = True
        try:
            with operation("load_checkpoint", sealed=True):
                with reported("load", path, core.collective):
                    yield
                storage.confirm_same(path, self._loaded, core.collective)
        finally:
            self._is_loading, self._loaded = False, None

    def load(self, path: PathLike, weights_only: bool | None) -> dict[str, Any]:
        self._source = path
        with self.loading(path):
            self._loaded = self._read(path, weights_only)
            checkpoint: dict[str, Any] = self._loaded.checkpoint
            layout.check(checkpoint, layout.LIGHTNING_VERSION)
        self._core.saves.note_loaded(checkpoint)
        return checkpoint

    def peek(self, path: PathLike, weights_only: bool | None) -> object:
        """The checkpoint, if possible without its tensors' values. Never communicates."""
        if self._io_is_users and not single.is_torch_archive(path):
            return self._load_with_plugin(path, weights_only)
        try:
            return storage.peek(path, weights_only=False if self._trusts_files(weights_only) else weights_only)
        except single.UntrustedCheckpointError:
            if not self._io_is_users:
                raise
            return self._load_with_plugin(path, weights_only)

    def _read(self, path: PathLike, weights_only: bool | None) -> storage.Loaded:
        if str(path).startswith(("http://", "https://")):  # Lightning caches downloads
            return storage.Loaded(self._load_with_plugin(path, weights_only))
        if self._io_is_users:
            identity = single.check(Location.of(path)) if single.is_torch_archive(path) else None
            return storage.Loaded(self._load_with_plugin(path, weights_only), identity)
        weights_only = False if self._trusts_files(weights_only) else weights_only
        return storage.read(path, weights_only=weights_only, mapped=self._core.needs.partitions_state)

    def _restorer(self, state: TrainingState) -> Restorer:
        return Restorer(self._source, state, self._core.collective)

    def load_weights(self, module: LightningModule, checkpoint: Mapping[str, Any], strict: bool) -> None:
        core = self._core
        with reported("load", self._source):
            layout.check(checkpoint, layout.WEIGHTS)
        if core.attached:
            self._restorer(core.state).weights(checkpoint[layout.WEIGHTS], strict=strict)
        elif core.needs.partitions_state and self._awaits_setup:  # the module may have been built in shards
            self._deferred_weights = (checkpoint[layout.WEIGHTS], strict)
        else:
            self._restorer(core.released_state(module)).weights(checkpoint[layout.WEIGHTS], strict=strict)

    def load_optimizers(
        self, module: LightningModule, optimizers: list[Optimizer], checkpoint: Mapping[str, Any]
    ) -> None:
        states = checkpoint[layout.OPTIMIZERS]
        if optimizers and not states:  # projects empty the list in on_load_checkpoint to get just that
            rank_zero_warn("The checkpoint %r holds no optimizer state, so the optimizers start afresh.", self._source)
            return
        with reported("load", self._source):
            if len(states) != len(optimizers):
                raise CheckpointError(
                    f"it holds {len(states)} optimizers, and configure_optimizers returned {len(optimizers)}. "
                    "Return the same ones, or load the weights alone with load_from_checkpoint."
                )
        for optimizer, saved in zip(optimizers, states, strict=True):
            restorer = self._restorer(self._state_of(module, optimizer))
            restorer.check_optimizer(optimizer, saved)
            restorer.optimizer(optimizer, saved)
