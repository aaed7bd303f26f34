"""Putting a fit back at the very moment of its checkpoint.

Lightning guesses that moment from its counters, and then skips or repeats work. Where a checkpoint has our entry, its
restart logic is switched off, the counters are set from the entry, and what was still owed is done here.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from rankwise.data import positions, randomness
from rankwise.data.feed import Feed
from rankwise.data.inspection import length_of
from rankwise.data.purpose import Purpose
from rankwise.data.reader import Reader
from rankwise.lightning.internals.checkpoints.progress import BATCH_OVER, EPOCH_HOOKS, MID_EPOCH, VALIDATED, Progress
from rankwise.lightning.internals.data.fetching import combined_reader_of, readers_of
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import DataFetcher, Trainer


class Resume:
    def __init__(self, trainer: Trainer, namespace: Namespace, feed: Feed, patches: Patches) -> None:
        self._trainer = trainer
        self._namespace = namespace
        self._feed, self._context = feed, feed.context
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._fit_loop: Any = fit_loop  # Lightning's annotations omit the counters that we set
        self._loop = loop
        self._progress = Progress(trainer, feed.context, patches)
        self._entry: dict[str, Any] = {}
        """The loaded entry, until the first epoch has started from it."""
        self._at: dict[str, Any] = {}
        """Its counters, from when the fit itself starts: before that, the Tuner may run the loop."""
        self._holds_loaders = False
        self._feed.after_fit = None
        connector = trainer._checkpoint_connector
        patches.around(connector, "dump_checkpoint", self._dump)
        patches.around(connector, "_restore_modules_and_callbacks", self._load)
        patches.around(trainer, "_run_stage", self._run_stage)
        patches.around(fit_loop, "run", self._run)
        patches.around(fit_loop, "on_run_start", self._start_training)
        patches.around(fit_loop, "on_advance_start", self._start_epoch)
        patches.around(loop, "reset", self._reset_epoch)
        patches.around(loop, "on_run_start", self._start_data)
        patches.around(loop.val_loop, "reset", self._start_validation)

    def hold(self, reader: Reader) -> None:
        """Lightning iterates a loader as soon as it has it, which would read rows that are done."""
        reader.paused = self._holds_loaders and reader.purpose is Purpose.TRAIN

    def _release(self) -> None:
        self._holds_loaders = False
        for reader in self._progress.readers:
            reader.paused = False

    def _dump(self, stock: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = stock(*args, **kwargs)
        if "optimizer_states" in checkpoint and (entry := self._entry or self._progress.entry()):
            checkpoint.setdefault("rankwise", {})["data"] = entry
        return checkpoint

    def _load(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        checkpoint = self._trainer._checkpoint_connector._loaded_checkpoint
        entry = checkpoint.get("rankwise", {}).get("data") or {}
        # A user who edits or removes the loops' state wants to start from there instead.
        if "trainer" in entry and _counts_agree(entry["trainer"], checkpoint):
            self._entry, self._holds_loaders = entry, True

    def _run_stage(self, stock: Callable[[], Any]) -> Any:
        self._at = self._entry.get("trainer", {})
        try:
            results = stock()
        except BaseException:
            if self._context.world_size == 1:  # others may be gone, and the entry needs them all
                with suppress(Exception):  # never in place of the first cause
                    self._feed.after_fit = self._entry or self._progress.entry()
            raise
        self._feed.after_fit = self._entry or self._progress.entry()
        return results

    def _run(self, stock: Callable[[], None]) -> None:
        if not self._at:
            self._release()
        else:
            self._fit_loop._combined_loader_states_to_load = []  # rank zero's, and ahead of training
            self._restore_metrics()
            self._restore_counters()
            self._fit_loop._loaded_from_state_dict = False
        with Patches() as patches:
            if self._at:
                patches.set(self._fit_loop, "reset", lambda: torch.set_grad_enabled(True))
            stock()

    def _restore_metrics(self) -> None:
        """Plateau schedulers and callbacks may read them before anything is logged again."""
        ranks = self._entry["ranks"]
        saved = ranks[self._context.rank % len(ranks)]["metrics"]
        metrics = {name: torch.tensor(value, device=self._context.device) for name, value in saved.items()}
        self._trainer._logger_connector._callback_metrics.update(metrics)

    def _restore_counters(self) -> None:
        at, loop = self._at, self._loop
        epoch = at["epoch"]
        self._set_epochs(epoch, epoch)
        _set_all(loop.batch_progress.total, at["all_batches"])
        _set_all(loop.batch_progress.current, at["batch"])
        loop._batches_that_stepped = at["logged_steps"]
        if at["stage"] == EPOCH_HOOKS:
            known = self._trainer.callback_metrics
            plateaus = [config for config in self._trainer.lr_scheduler_configs if config.reduce_on_plateau]
            if at["last"] and all(config.monitor in known for config in plateaus):
                loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self._set_epochs(epoch + 1, epoch + 1)

    def _set_epochs(self, begun: int, ended: int) -> None:
        for tracker in (self._fit_loop.epoch_progress.total, self._fit_loop.epoch_progress.current):
            _set_all(tracker, ended)
            tracker.ready = tracker.started = begun

    def _start_training(self, stock: Callable[[], None]) -> None:
        stock()
        if not self._at:
            return
        fit_loop, val_loop = self._fit_loop, self._loop.val_loop
        for loop in (fit_loop, self._loop, val_loop):
            loop.on_iteration_done()  # which ends its restart
        _set_all(val_loop.batch_progress.total, val_loop.batch_progress.total.completed)
        self._release()
        readers = self._progress.readers
        self._progress.evaluation_was_warm = self._entry["evaluation_warm"]
        if len(readers) != len(self._entry["loaders"]):
            self._context.warn_once(
                f"The checkpoint was saved with {len(self._entry['loaders'])} training loaders and there are "
                f"{len(readers)} now, so the epoch starts from its beginning."
            )
            self._at = self._at | {"stage": None}
        elif self._at["stage"] not in MID_EPOCH:
            for reader, saved in zip(readers, self._entry["loaders"], strict=True):
                reader.seek(saved)
        fit_loop._last_train_dl_reload_epoch, val_loop._last_val_dl_reload_epoch = self._at["reloads"]
        self._restore_random()

    def _restore_random(self) -> None:
        if (state := positions.random_state(self._context, self._entry)) is not None:
            randomness.restore(state, self._context.device)

    @property
    def _is_mid_epoch(self) -> bool:
        return self._at.get("stage") in MID_EPOCH

    def _start_epoch(self, stock: Callable[[], None]) -> None:
        # A stopped fit has run the epoch's end hooks, so its start hooks run again. Otherwise, as in Lightning, not.
        if not self._is_mid_epoch or self._at["stopped"]:
            stock()
            return
        self._set_epochs(self._at["epoch"] + 1, self._at["epoch"])
        self._fit_loop._restart_stage = self._namespace.module("loops.fit_loop").RestartStage.RESTARTED_MID_EPOCH
        stock()
        callbacks = self._namespace.module("callbacks")
        for callback in self._trainer.callbacks:
            if isinstance(callback, callbacks.GradientAccumulationScheduler | callbacks.ProgressBar):
                callback.on_train_epoch_start(self._trainer, self._trainer.lightning_module)  # they save no state

    def _reset_epoch(self, stock: Callable[[], None]) -> None:
        if not self._is_mid_epoch:
            stock()

    def _start_data(self, stock: Callable[[Any], None], fetcher: DataFetcher) -> None:
        if not self._at:
            stock(fetcher)
            return
        at, loop, mid_epoch = self._at, self._loop, self._is_mid_epoch
        if mid_epoch:
            self._seek_into_epoch(fetcher)
        else:
            iter(fetcher)
        with Patches() as patches:
            patches.set(loop, "_restarting", True)  # or it would iterate once more
            stock(fetcher)
        self._entry, self._at = {}, {}
        if mid_epoch and at["stage"] != BATCH_OVER:
            loop._skip_next_val = at["stage"] == VALIDATED
            with Patches() as patches:
                if at.get("validation_owed"):  # a clock that made it due has started again
                    patches.set(loop, "_should_check_val_fx", lambda _: self._trainer.enable_validation)
                loop.on_advance_end(fetcher)

    def _seek_into_epoch(self, fetcher: DataFetcher) -> None:
        at, readers, progress = self._at, self._progress.readers, self._loop.batch_progress
        done, unchanged = [], True
        for reader, saved in zip(readers, self._entry["loaders"], strict=True):
            done.append(reader.seek(saved))
            if saved[0]["pass"] is None and not at["last"] and self._fit_loop._combined_loader._mode == "max_size":
                reader.stay_ended()
            else:
                unchanged &= reader.layout == saved[0]["layout"] and done[-1] == (saved[0]["pass"] or {}).get("steps")
        length = self._trainer.num_training_batches
        if at["last"]:
            batch = at["batch"] if length == math.inf else int(length)
        else:
            batch = min(at["batch"] if unchanged else done[self._epoch_loader(readers)], length)
        _set_all(progress.current, batch)
        progress.is_last_batch = at["last"] or batch == length
        combined_reader = combined_reader_of(self._fit_loop)
        assert combined_reader is not None
        combined_reader.fetches.clear()
        combined_reader.cycled = [] if progress.is_last_batch else list(at["cycled"])
        ranks = self._entry["ranks"][self._context.rank :: self._context.world_size]
        self._progress.resumed_totals = [total for rank in ranks for total in rank["totals"]]
        self._restore_random()
        self._progress.resumed(at["stage"], at["cycled"])
        if not progress.is_last_batch:
            iter(fetcher)
            self._restore_random()
        elif not at["last"]:
            for reader in readers:
                reader.leave_pass()

    def _epoch_loader(self, readers: list[Reader]) -> int:
        """The loader whose length is the epoch's."""
        lengths = [math.inf if (length := length_of(reader)) is None else length for reader in readers]
        return lengths.index(min(lengths) if self._fit_loop._combined_loader._mode == "min_size" else max(lengths))

    def _start_validation(self, stock: Callable[[], None]) -> None:
        if self._progress.evaluation_was_warm and not self._trainer.reload_dataloaders_every_n_epochs:
            for reader in readers_of(self._loop.val_loop):
                reader.was_warm = reader.cursor is None
        self._progress.evaluation_was_warm = False
        stock()


def _counts_agree(at: dict[str, Any], checkpoint: dict[str, Any]) -> bool:
    fit_loop = (checkpoint.get("loops") or {}).get("fit_loop", {})
    return bool(fit_loop.get("epoch_progress", {}).get("current", {}).get("completed", -2) - at["epoch"] in (0, 1))


def _set_all(tracker: Any, count: int) -> None:
    tracker.ready = tracker.started = tracker.processed = tracker.completed = count
