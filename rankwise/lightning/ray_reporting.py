"""Reporting a fit's metrics and checkpoints to Ray Train. Nothing here imports Ray until it runs in a worker."""

from __future__ import annotations

import itertools
import os
import posixpath
import time
from datetime import datetime
from functools import cache
from typing import Any, cast

from rankwise.checkpoints import wait_for_saves
from rankwise.checkpoints.failures import reported
from rankwise.checkpoints.ray_storage import run_storage, url_of
from rankwise.clusters.ray import is_train_worker
from rankwise.errors import ConfigurationError
from rankwise.lightning.internals.stock_types import LightningModule, Trainer
from rankwise.lightning.ranks import RankBridge
from rankwise.rank_zero import rank_zero_info

_FILE = "checkpoint.ckpt"  # as Ray's own callback names it
_FIT = "rankwise_fit"
_SECONDS_BETWEEN_POLLS = 2.0
# Ray Train keeps one newest checkpoint for a function that may fit several times, and restarts it in a new process.
_fits = itertools.count()


class Reporter:
    """The hooks of ``rankwise.ray.ReportCallback``."""

    def __init__(
        self, *, every_n_epochs: int | None = 1, every_n_train_steps: int | None = None, save_checkpoints: bool = True
    ) -> None:
        for name, count in (("every_n_epochs", every_n_epochs), ("every_n_train_steps", every_n_train_steps)):
            if count is not None and (type(count) is not int or count < 1):
                raise ConfigurationError(f"{name}={count!r} is not a count. Pass a whole number from 1 up, or None.")
        self._epochs, self._steps, self._saves = every_n_epochs, every_n_train_steps, save_checkpoints
        self._fit = self._last_step = 0
        self._preemption = _PreemptionPoll()

    @property
    def state_key(self) -> str:
        """With "Checkpoint" in it, Lightning calls this after the module's own epoch-end hook has logged."""
        return "RayCheckpointReporter"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if not is_train_worker(os.environ):
            raise ConfigurationError(
                "ReportCallback reports to Ray Train, and this process is no worker of a TorchTrainer. Create the "
                "Trainer in a TorchTrainer's function. With launcher='ray', use ModelCheckpoint and max_restarts=."
            )
        self._fit = next(_fits)

    def checkpoint_to_resume(self) -> str | None:
        """Ray Train's newest checkpoint, if this same fit reported it before the workers were restarted."""
        return _before_the_restart().get(self._fit)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_step, self._preemption = trainer.global_step, _PreemptionPoll()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        before, step = self._last_step, trainer.global_step
        if step == before:  # gradients are still accumulating
            return
        self._last_step = step
        if self._saves and self._preemption.is_announced(trainer):
            # Ray Train would count an exit as a failure. It restarts the workers itself, once the node has gone.
            rank_zero_info("Ray is about to take a node away. Saving step %d, and training on until it does.", step)
            self._report(trainer)
        elif self._steps and step // self._steps > before // self._steps:
            self._report(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._epochs and (trainer.current_epoch + 1) % self._epochs == 0:
            self._report(trainer)

    def _report(self, trainer: Trainer) -> None:
        report(trainer, save=self._saves, metadata={_FIT: self._fit})


@cache
def _before_the_restart() -> dict[int | None, str]:
    """Ray's newest checkpoint, by its fit. Read once, since an earlier fit that runs again reports over it."""
    import ray.train

    newest = ray.train.get_checkpoint()
    return {} if newest is None else {newest.get_metadata().get(_FIT): url_of(posixpath.join(newest.path, _FILE))}


class _PreemptionPoll:
    """Asking Ray is a round trip that all ranks must make together, so rank zero spaces the steps at which they do."""

    def __init__(self) -> None:
        self._stride = self._countdown = 1
        self._asked_at = time.monotonic()
        self._known: set[str] = set()

    def is_announced(self, trainer: Trainer) -> bool:
        """Collective, after each optimizer step. True once for each node."""
        import ray.train

        self._countdown -= 1
        if self._countdown:
            return False
        notice, elapsed = ray.train.get_preemption_info(), time.monotonic() - self._asked_at
        stride = round(self._stride * min(4.0, _SECONDS_BETWEEN_POLLS / elapsed))
        self._stride = self._countdown = trainer.strategy.broadcast(max(1, stride))
        self._asked_at = time.monotonic()
        new = set(notice.preempted_node_ids if notice else ()) - self._known
        self._known |= new
        return bool(new)


def report(trainer: Trainer, *, save: bool = True, metadata: dict[str, int] | None = None, **options: Any) -> None:
    """Collective. The ranks write straight into the run's storage, where a sharded checkpoint's parts meet."""
    import ray.train

    metrics: dict[str, Any] = {name: value.tolist() for name, value in trainer.callback_metrics.items()}
    metrics |= {"epoch": trainer.current_epoch, "step": trainer.global_step}
    if not save:
        ray.train.report(metrics)
        return
    storage = run_storage()
    name = trainer.strategy.broadcast(f"checkpoint_{datetime.now():%Y-%m-%d_%H-%M-%S.%f}")
    folder = storage.build_checkpoint_path_from_name(name)
    with reported("save", folder, cast(RankBridge, trainer.strategy).core.collective):
        target = url_of(posixpath.join(folder, _FILE))
    trainer.save_checkpoint(target, weights_only=False)
    wait_for_saves(trainer.strategy)
    checkpoint = ray.train.Checkpoint(folder, storage.storage_filesystem) if trainer.is_global_zero else None
    if checkpoint is not None and metadata:
        checkpoint.set_metadata(metadata)
    in_place = ray.train.CheckpointUploadMode.NO_UPLOAD
    ray.train.report(metrics, checkpoint, name, in_place, **(options if checkpoint else {}))
