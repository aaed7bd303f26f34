"""``fabric.save`` and ``fabric.load``: whole state under the user's own keys, as Fabric writes it on one device."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from rankwise.checkpoints import layout, storage
from rankwise.checkpoints.deferred import fetch_all
from rankwise.checkpoints.failures import reported
from rankwise.checkpoints.files import PathLike
from rankwise.checkpoints.restoring import Restorer
from rankwise.checkpoints.snapshot import Snapshot
from rankwise.checkpoints.state import TrainingState
from rankwise.collectives import Collective, SerialCollective
from rankwise.data.inspection import is_stateful
from rankwise.diagnostics.activity import operation
from rankwise.errors import CheckpointError, ConfigurationError
from rankwise.lightning.checkpoints import CheckpointFiles
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.stock_types import CheckpointIO
from rankwise.strategies import Strategy

Filters = Mapping[str, Callable[[str, Any], bool]]


class FabricCheckpoints(CheckpointFiles):
    def __init__(self, core: Strategy, namespace: Namespace, io: CheckpointIO | None = None) -> None:
        super().__init__(core, namespace, io)
        self.loaders: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        """Those that we split. Scripts skip ahead by themselves, so only one in the state brings its position."""

    def __reduce__(self) -> tuple[object, ...]:
        return FabricCheckpoints, (self._core, self._namespace), {"io": self.io}  # split loaders do not travel

    def state_of(self, item: nn.Module | Optimizer) -> TrainingState:
        """The engine's for what it holds, and a plain one for anything else."""
        plain = TrainingState(item if isinstance(item, nn.Module) else nn.Module())
        return self._engines_state(item) or plain

    def _engines_state(self, item: object) -> TrainingState | None:
        states = reversed(self._core.states)
        return next((each for each in states if any(item is own for own in (each.module, *each.optimizers))), None)

    def _whole(self, module: nn.Module) -> AbstractContextManager[None]:
        """For a part of a model, and for a container of several."""
        is_spread = self._core.needs.partitions_state and self._engines_state(module) is None
        return self._core.whole_weights(module, on_cpu=True) if is_spread else nullcontext()

    def _is_loader(self, item: object) -> bool:
        return isinstance(item, DataLoader) and item in self.loaders

    # Saving.

    def save(self, path: PathLike, state: Mapping[str, Any], storage_options: object, filters: Filters) -> None:
        core = self._core
        if layout.OURS in state:
            raise ConfigurationError(f"The state has the key {layout.OURS!r}, which rankwise uses. Choose another.")
        self._check_options(storage_options)
        with operation("save_checkpoint", sealed=True):
            for model in core.models.trained:
                with core.models.using(model):
                    core.checks.before_checkpoint()
            snapshot = Snapshot(core.collective) if storage.is_sharded(core.context) else None
            checkpoint = {name: self._saved(item, snapshot) for name, item in state.items()}
            for name, keeps in filters.items():
                if isinstance(checkpoint[name], dict):
                    checkpoint[name] = {key: value for key, value in checkpoint[name].items() if keeps(key, value)}
            storage.complete(core.context, core.plan, core.saves, checkpoint)
            if (progress := self._progress(state)) is not None:
                checkpoint[layout.OURS] |= progress
            elif snapshot is None:  # weights alone are often loaded strictly, key by key
                del checkpoint[layout.OURS]
            if self._io_is_users:
                self._save_with_plugin(checkpoint, path, storage_options)
            else:  # not in the background: scripts read, copy and upload a checkpoint as soon as save() returns
                storage.save(core.context, core.saves, checkpoint, path, snapshot, overlap=False)

    def _saved(self, item: Any, snapshot: Snapshot | None) -> Any:
        keep = self._core.is_rank_zero
        if isinstance(item, nn.Module):
            with self._whole(item):
                return snapshot.weights(self.state_of(item)) if snapshot else self.state_of(item).weights(keep=keep)
        if isinstance(item, Optimizer):
            state = self.state_of(item)
            return snapshot.optimizer_state(state, item) if snapshot else state.optimizer_state(item, keep=keep)
        if self._is_loader(item):
            return None
        return item.state_dict() if is_stateful(item) else item

    def _progress(self, state: Mapping[str, Any]) -> dict[str, Any] | None:
        core, has_loader = self._core, any(map(self._is_loader, state.values()))
        if not (has_loader or any(isinstance(item, Optimizer) for item in state.values())):
            return None
        return {
            "data": core.feed.state_dict() if has_loader else None,
            "loss_scale": None if core.scaler is None else core.scaler.state_dict(),
        }

    # Loading.

    def load_raw(self, path: PathLike, item: nn.Module | Optimizer, strict: bool, weights_only: bool | None) -> None:
        core = self._core
        # As in Fabric, rank zero alone may load what is yet to be set up.
        is_shared = self._engines_state(item) is not None
        ranks = core.collective if is_shared else SerialCollective(core.device)
        with operation("load_checkpoint", sealed=True) if is_shared else nullcontext():
            self._restore(path, item, self._read(path, weights_only, ranks)[0], strict, ranks)

    def load(self, path: PathLike, state: dict[str, Any], strict: bool, weights_only: bool | None) -> dict[str, Any]:
        core = self._core
        with operation("load_checkpoint", sealed=True):
            checkpoint, ours = self._read(path, weights_only, core.collective)
            for name in state if strict else ():
                if name not in checkpoint:
                    raise KeyError(
                        f"The state has the key {name!r}, which the checkpoint {str(path)!r} lacks. Leave it out, or "
                        "pass strict=False."
                    )
            found = {name: item for name, item in state.items() if name in checkpoint}
            optimizers = {name: item for name, item in found.items() if isinstance(item, Optimizer)}
            for name, item in optimizers.items():  # before anything has changed
                Restorer(path, self.state_of(item), core.collective).check_optimizer(item, checkpoint[name])
            for name, item in found.items():
                saved = checkpoint.pop(name)
                if isinstance(item, nn.Module | Optimizer):
                    self._restore(path, item, saved, strict, core.collective)
                elif self._is_loader(item) and ours.get("data"):
                    core.feed.load_state_dict(ours["data"])
                elif is_stateful(item):
                    item.load_state_dict(fetch_all(saved))
                elif not self._is_loader(item):
                    state[name] = fetch_all(saved)
            if optimizers and core.scaler is not None and ours.get("loss_scale"):
                core.scaler.load_state_dict(ours["loss_scale"])
            with reported("load", path, core.collective):
                rest: dict[str, Any] = fetch_all(checkpoint)
            return rest

    def _read(
        self, path: PathLike, weights_only: bool | None, ranks: Collective
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The user's entries, and ours."""
        with reported("load", path, ranks):
            if self._io_is_users or str(path).startswith(("http://", "https://")):
                loaded = storage.Loaded(self._load_with_plugin(path, weights_only))
            else:
                loaded = storage.read(path, weights_only=False if self._trusts_files(weights_only) else weights_only)
            layout.check(loaded.checkpoint, None)
        storage.confirm_same(path, loaded, ranks)
        self._core.saves.note_loaded(loaded.checkpoint)
        return loaded.checkpoint, loaded.checkpoint.pop(layout.OURS, {})

    def _restore(
        self, path: PathLike, item: nn.Module | Optimizer, saved: Mapping[str, Any], strict: bool, ranks: Collective
    ) -> None:
        restorer = Restorer(path, self.state_of(item), ranks)
        if isinstance(item, Optimizer):
            restorer.check_optimizer(item, saved)
            restorer.optimizer(item, saved)
            return
        if any(each.is_meta for each in item.parameters()):
            raise CheckpointError(
                f"Could not load the checkpoint {str(path)!r}: the {type(item).__name__} is on the meta device, which "
                "keeps no values. Load it after fabric.setup()."
            )
        with self._whole(item):
            restorer.weights(saved, strict=strict)
