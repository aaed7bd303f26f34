"""What a spawned or forked rank sends back, so that the caller's trainer looks as if it had done the work."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.checkpoints.state import PartitionedState, TrainingState
from rankwise.containers import map_tensors
from rankwise.lightning.internals import log_folders
from rankwise.lightning.internals.callbacks import tuner
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.stock_types import Callback, LightningDataModule, Loop, Trainer
from rankwise.rank_zero import rank_zero_warn

_LOOPS = ("fit_loop", "validate_loop", "test_loop", "predict_loop")
_MEMBERS = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
Shapes = dict[str, tuple[int, ...] | None]


@dataclass(kw_only=True)
class Outcome:
    result: object
    state: Any
    should_stop: bool
    ckpt_path: Any
    weights: dict[str, Any] | None
    members: dict[str, Any] | None
    """The module's layers themselves, where ``setup`` or ``configure_model`` built some that the caller lacks."""
    training_state: dict[str, Any] | None
    progress: dict[str, Any]
    callbacks: dict[str, Any]
    datamodule: dict[str, Any] | None
    metrics: dict[str, dict[str, Any]]
    tuned: dict[str, Any]
    log_versions: list[int | str]
    loss_scale: dict[str, Any] | None = None
    data_position: dict[str, Any] | None = None

    @classmethod
    def collect(
        cls,
        trainer: Trainer,
        namespace: Namespace,
        result: object,
        shapes_before: Shapes,
        state: TrainingState,
        state_of: Callable[[Optimizer], dict[str, Any]],
    ) -> Outcome | None:
        """Called on every rank. Only a node's first reports."""
        module, fitted = trainer.lightning_module, trainer.state.fn == "fit"
        training_state = None
        if fitted:
            training_state = {
                "optimizer_states": [state_of(optimizer) for optimizer in trainer.optimizers],
                "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            }
        reports = trainer.local_rank == 0
        is_split, is_changed = isinstance(state, PartitionedState), fitted or bool(trainer.ckpt_path)
        rebuilt = shapes_of(module) != shapes_before
        weights = state.weights(keep=reports) if is_changed and not rebuilt and (reports or is_split) else None
        if rebuilt and is_split and is_changed:
            rank_zero_warn(
                "The layers that the ranks have built stay split over them, so the calling process gets no weights. "
                "Load them from a checkpoint, build the layers in __init__, or use the default launcher."
            )
        if not reports:
            return None
        return cls(
            result=result,
            tuned=tuner.results_of(trainer, namespace),
            log_versions=log_folders.versions(trainer, namespace),
            state=trainer.state,
            should_stop=trainer.should_stop,
            ckpt_path=trainer.ckpt_path,
            weights=weights,
            members={name: vars(module)[name] for name in _MEMBERS} if rebuilt and not is_split else None,
            training_state=training_state,
            progress={name: getattr(trainer, name).state_dict() for name in _LOOPS},
            callbacks={callback.state_key: _state_of(callback) for callback in trainer.callbacks},
            datamodule=None if trainer.datamodule is None else _state_of(trainer.datamodule),
            metrics={
                name: dict(getattr(trainer, name))
                for name in ("callback_metrics", "logged_metrics", "progress_bar_metrics")
            },
        )

    def on_cpu(self) -> Outcome:
        """For a caller that may have no such device, and a launcher that pickles tensors where they are."""
        layers = (self.members or {}).get("_modules", {}).values()
        for attributes in (vars(each) for layer in layers if layer is not None for each in layer.modules()):
            attributes.update({name: value.cpu() for name, value in attributes.items() if isinstance(value, Tensor)})
        return cast(Outcome, map_tensors(lambda tensor: tensor.cpu(), self))

    def apply_to(self, trainer: Trainer, namespace: Namespace) -> None:
        """Update the caller's trainer and module."""
        module = trainer.lightning_module
        module.trainer = trainer
        if self.members is not None:
            for name in (name for members in self.members.values() for name in members):
                vars(module).pop(name, None)  # a placeholder like `self.net = None` would hide the layer
            vars(module).update(self.members)
        if self.weights is not None:
            trainer.precision_plugin.convert_module(module)
            module.load_state_dict(self.weights, strict=False)  # a state_dict override may leave frozen layers out
        trainer.state, trainer.should_stop = self.state, self.should_stop
        trainer._checkpoint_connector._ckpt_path = self.ckpt_path
        for name, progress in self.progress.items():
            _load_progress(namespace, getattr(trainer, name), progress, "")
        self._apply_to_callbacks(trainer, namespace)
        if self.datamodule and trainer.datamodule is not None:
            with _unless_not_set_up(trainer.datamodule):
                trainer.datamodule.load_state_dict(self.datamodule)
        for name, values in self.metrics.items():
            setattr(trainer._logger_connector, f"_{name}", values)
        log_folders.take_versions(trainer, namespace, self.log_versions)
        tuner.apply_results(trainer, namespace, self.tuned)

    def _apply_to_callbacks(self, trainer: Trainer, namespace: Namespace) -> None:
        checkpointer = namespace.module("callbacks").ModelCheckpoint
        for callback in trainer.callbacks:
            if state := self.callbacks.get(callback.state_key):
                if isinstance(callback, checkpointer):
                    callback.dirpath = state["dirpath"]  # it drops most of a state that comes from another folder
                    callback.current_score = state["current_score"]
                with _unless_not_set_up(callback):
                    callback.load_state_dict(state)


def _state_of(owner: Callback | LightningDataModule) -> dict[str, Any]:
    state = {}
    with _unless_not_set_up(owner):
        state = owner.state_dict()
    return state


@contextmanager
def _unless_not_set_up(owner: Callback | LightningDataModule) -> Iterator[None]:
    """Lightning moves this state only through checkpoints, so its owner may count on ``setup`` or a first batch."""
    try:
        yield
    except Exception as error:
        rank_zero_warn(
            f"The calling process does not get the ranks' state of {type(owner).__name__} ({error!r}). "
            "The run is not affected. To read that state afterwards, use the default launcher."
        )


def _load_progress(namespace: Namespace, loop: Loop, progress: dict[str, Any], prefix: str) -> None:
    """Counters only: ``loop.load_state_dict`` would also make the next fit a restart."""
    own = {key: value for key, value in progress.get(f"{prefix}state_dict", {}).items() if key != "combined_loader"}
    loop._load_from_state_dict(progress | {f"{prefix}state_dict": own}, prefix)
    for name, child in vars(loop).items():
        if isinstance(child, namespace.module("loops.loop")._Loop):
            _load_progress(namespace, child, progress, f"{prefix}{name}.")


def shapes_of(module: nn.Module) -> Shapes:
    def describe(tensor: Tensor) -> tuple[int, ...] | None:
        return None if nn.parameter.is_lazy(tensor) or tensor.is_meta else tensor.shape

    return {name: describe(tensor) for name, tensor in (*module.named_parameters(), *module.named_buffers())}


def interrupt(trainer: Trainer, namespace: Namespace, error: BaseException) -> None:
    """Run ``on_exception`` hooks in the rank that failed. Lightning runs them only in the caller."""
    namespace.module("trainer.call")._interrupt(trainer, error)
