"""The Estimator's Trainer: its flags, its checkpoints, the history of its metrics, and the best weights."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from lightning_utilities.core.overrides import is_overridden
from torch import nn

from rankwise.checkpoints import layout, storage
from rankwise.checkpoints.deferred import fetch_all
from rankwise.errors import ConfigurationError
from rankwise.lightning.internals.namespace import NAMESPACES, Namespace
from rankwise.lightning.internals.stock_types import LightningModule, Trainer
from rankwise.rank_zero import rank_zero_warn
from rankwise.spark.settings import whole_number

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import ModelCheckpoint

History = list[dict[str, float]]
_MONITOR = "val_loss"
_SET_BY = {"devices": "num_workers", "num_nodes": "num_workers", "default_root_dir": "store"}


def namespace_of(module: object) -> Namespace:
    for namespace in NAMESPACES:
        if isinstance(module, nn.Module) and any(map(namespace.defines, type(module).__mro__)):
            return namespace
    raise ConfigurationError(
        f"model= is {module if isinstance(module, type) else f'a {type(module).__name__}'}, and the Estimator trains "
        "an instance of a LightningModule. Pass one, with a training_step and configure_optimizers."
    )


def overrides(module: LightningModule, hook: str) -> bool:
    return is_overridden(hook, module, namespace_of(module).module("core").LightningModule)


class _Recorder:
    """A callback that notes the metrics at the end of each epoch. Its state is in checkpoints, so restarts keep it."""

    def __init__(self) -> None:
        self.epochs: dict[int, dict[str, float]] = {}
        self._ended: int | None = None

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._ended = trainer.current_epoch
        self.epochs[trainer.current_epoch] = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        self._note_metrics(trainer, module)

    def _note_metrics(self, trainer: Trainer, module: LightningModule) -> None:
        if self._ended is not None:
            for name, value in trainer.callback_metrics.items():
                if value.numel() == 1 and name not in ("epoch", "step"):
                    self.epochs[self._ended][name] = float(value)

    # The module's own on_train_epoch_end runs after ours, and may log more.
    on_train_epoch_start = on_train_end = _note_metrics

    def state_dict(self) -> dict[str, dict[int, dict[str, float]]]:
        return {"epochs": self.epochs}

    def load_state_dict(self, state: dict[str, dict[int, dict[str, float]]]) -> None:
        self.epochs = state["epochs"]


def make_trainer(
    module: LightningModule, flags: Mapping[str, Any], folder: str, *, workers: int, batch_size: int, validates: bool
) -> Trainer:
    """A Trainer that runs ``workers`` ranks on Spark, and keeps its logs and checkpoints in ``folder``."""
    _check_flags(flags)
    namespace = namespace_of(module)
    stock = namespace.module("callbacks")
    given = flags.get("callbacks") or []
    callbacks = [given] if isinstance(given, stock.Callback) else list(given)
    callbacks.append(type("History", (_Recorder, stock.Callback), {})())
    saves = flags.get("enable_checkpointing") is not False and not flags.get("barebones")
    if saves and not any(isinstance(callback, stock.Checkpoint) for callback in callbacks):
        checkpoint = partial(stock.ModelCheckpoint, posixpath.join(folder, "checkpoints"))
        if validates:
            best = checkpoint("best-{epoch}-{step}", monitor=_MONITOR)
            callbacks += [stock.LambdaCallback(on_validation_end=partial(_check_monitor, best)), best]
        is_rare = flags.get("check_val_every_n_epoch", 1) != 1  # Lightning would then save only after a validation
        # Last, so that it records which is the best.
        callbacks.append(checkpoint("latest-{epoch}-{step}", save_on_train_epoch_end=is_rare or None))
    if namespace.name == "pytorch_lightning":
        from rankwise.pytorch_lightning import Trainer as make
    else:
        from rankwise.lightning.trainer import Trainer as make  # type: ignore[assignment]
    own = {"launcher": "spark", "num_nodes": workers, "devices": 1, "default_root_dir": folder, "callbacks": callbacks}
    return cast(Trainer, make(**{**flags, **own, **_default_step(flags, callbacks, stock, workers * batch_size)}))


def _default_step(flags: Mapping[str, Any], callbacks: list[Any], stock: ModuleType, rows: int) -> dict[str, int]:
    """Without ``global_batch_size``, an epoch's last step would repeat rows to give the ranks equal batches."""
    chosen = {**getattr(flags.get("strategy"), "given_options", {}), **flags}.get("global_batch_size")
    if chosen is not None or any(isinstance(each, stock.GradientAccumulationScheduler) for each in callbacks):
        return {}
    accumulation = whole_number("accumulate_grad_batches", flags.get("accumulate_grad_batches", 1), minimum=1)
    return {"global_batch_size": rows * accumulation}


def _check_flags(flags: Mapping[str, Any]) -> None:
    for name in flags.keys() & _SET_BY.keys():
        raise ConfigurationError(
            f"trainer_args has {name}={flags[name]!r}, which the Estimator sets from {_SET_BY[name]}=. Pass that alone."
        )
    for name, needed in (("launcher", "spark"), ("use_distributed_sampler", True)):
        if flags.get(name, needed) != needed:
            raise ConfigurationError(
                f"trainer_args has {name}={flags[name]!r}, but the Estimator runs on Spark's executors and splits the "
                "rows over them. Drop it."
            )


def _check_monitor(best: ModelCheckpoint, trainer: Trainer, module: LightningModule) -> None:
    if best.save_top_k and not trainer.sanity_checking and _MONITOR not in trainer.callback_metrics:
        best.save_top_k = 0
        rank_zero_warn(
            f"The model logs no {_MONITOR!r}, so the Estimator keeps the last weights and not the best. Log it, or "
            "pass a ModelCheckpoint that monitors another metric among the callbacks in trainer_args."
        )


def history_of(trainer: Trainer) -> History:
    recorder = next(callback for callback in trainer.callbacks if isinstance(callback, _Recorder))
    return list(recorder.epochs.values())


def restore_best(trainer: Trainer, module: LightningModule) -> None:
    """Load the checkpoint with the best monitored metric. Where none is monitored, the last weights stay."""
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "monitor", None) and (path := getattr(callback, "best_model_path", None)):
            checkpoint = storage.read(path, weights_only=False).checkpoint  # this fit has just written it
            checkpoint[layout.WEIGHTS] = fetch_all(checkpoint[layout.WEIGHTS])
            module.on_load_checkpoint(checkpoint)
            module.load_state_dict(checkpoint[layout.WEIGHTS], strict=module.strict_loading)
            return
