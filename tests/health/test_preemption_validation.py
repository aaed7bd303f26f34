"""A signal during a fit's validation does not wait for its end, unless the checkpoint would be the worse for it."""

import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from rankwise.health.preemption import Preempted
from tests.clusters.job import (
    BATCH,
    EVERY_ROW,
    TWO_RANKS,
    Event,
    Model,
    assert_bit_equal,
    elsewhere,
    make_trainer,
    noted,
    rows,
    trained_rows,
    weights,
)
from tests.health.scheduler import Scheduler

VALIDATION_ROWS = 24
needs_lightning_2_6 = pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="new in Lightning 2.6")


class Noisy(Model):
    """Validation draws random numbers, and its mean steers the learning rate."""

    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch, "evaluated") + torch.rand(())
        self.log("loss", loss, sync_dist=True, batch_size=len(batch[0]))

    def on_validation_end(self):
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] *= 1 - float(self.trainer.callback_metrics["loss"]) / 10


class CountsInAMetric(Noisy):
    def __init__(self):
        super().__init__()
        self.seen = SumMetric()
        self.seen.persistent(True)

    def on_validation_batch_end(self, *_):
        self.seen.update(1)


class CountsBatches(pl.Callback):
    count = 0

    def on_validation_batch_end(self, *_):
        self.count += 1

    def on_train_end(self, trainer, module):
        module.layers[0].bias.detach().add_(self.count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class SwapsWeights(pl.Callback):
    def on_validation_start(self, trainer, module):
        module.layers[0].weight.data.neg_()

    on_validation_end = on_validation_start


class SavesItsCount(CountsBatches):
    on_validation_start = CountsBatches.on_validation_batch_end
    on_validation_batch_end = pl.Callback.on_validation_batch_end
    state_dict = pl.Callback.state_dict

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["count"] = self.count

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.count = checkpoint["count"]


class HalvesAndRestoresWeights(pl.Callback):
    """DeepSpeed notices these edits, and would carry them over to its master weights if those were read meanwhile."""

    def on_validation_start(self, trainer, module):
        module.layers[0].weight.mul_(0.5)

    def on_validation_end(self, trainer, module):
        module.layers[0].weight.mul_(2)


class StepsTheScheduler(pl.Callback):
    def on_validation_start(self, trainer, module):
        module.lr_schedulers().step()


class ValidatesFirst(pl.Callback):
    def on_train_start(self, trainer, module):
        if trainer.global_step == 0:
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True


class MakesValidationDueByTheClock(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3:
            trainer._last_val_time = time.monotonic() - 7200


class HoldsASparseBuffer(Noisy):
    def __init__(self):
        super().__init__()
        self.register_buffer("graph", torch.eye(3).to_sparse())


class TakesItsOwnBatches(Noisy):
    """Rank one takes two batches a step, and so makes half as many steps."""

    def validation_step(self, dataloader_iter):
        for _ in range(1 + self.global_rank):
            self.loss(next(dataloader_iter)[0], "evaluated")

    def on_validation_end(self):
        pass


def averaging():
    return pl.callbacks.WeightAveraging()


def fit(*callbacks, model=Noisy, makes=(), workers=0, seed=0, **flags):
    torch.manual_seed(seed)
    module = model()
    trainer = make_trainer(*callbacks, *(make() for make in makes), **{"val_check_interval": 4} | flags)
    validation = DataLoader(rows(VALIDATION_ROWS), BATCH, num_workers=workers, persistent_workers=workers > 0)
    trainer.fit(module, DataLoader(rows(), BATCH, shuffle=True), validation)
    torch.save(module.state_dict(), "weights.pt")
    return trainer


@pytest.fixture
def rows_validated_before_the_save(tmp_path, monkeypatch):
    """Signal in a validation batch, requeue, and check that the job ends as an unbroken one does."""
    scheduler = Scheduler(tmp_path, monkeypatch)

    def run(call=2, hook="on_validation_batch_start", **arguments):
        scheduler.start(job=41)
        elsewhere(fit, **arguments)
        last_rank = arguments.get("devices", 1) - 1
        with pytest.raises(Preempted):
            fit(Event("SIGUSR1", call, last_rank, hook), **arguments)
        validated = sum(map(len, noted("evaluated")))
        scheduler.start(job=41, requeues=1)
        fit(seed=1, **arguments)
        assert trained_rows() == EVERY_ROW
        assert_bit_equal(weights(), weights("unbroken"))
        return validated

    return run


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_3"])
@pytest.mark.parametrize("makes", [[], pytest.param([averaging], marks=needs_lightning_2_6)], ids=["plain", "averaged"])
def test_all_ranks_stop_after_the_batch(rows_validated_before_the_save, strategy, makes):
    assert rows_validated_before_the_save(strategy=strategy, makes=makes, **TWO_RANKS) == 2 * 2 * BATCH


@pytest.mark.parametrize(
    ("call", "arguments"),
    [(2, {"val_check_interval": 1.0}), (6, {}), (2, {"workers": 1}), (8, {"workers": 1})],
    ids=["epoch end", "last batch", "new workers", "running workers"],
)
def test_the_resumed_run_validates_anew(rows_validated_before_the_save, call, arguments):
    assert rows_validated_before_the_save(call, **arguments) == call * BATCH


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"makes": [SwapsWeights]}, "has changed"),
        ({"makes": [StepsTheScheduler]}, "has changed"),
        ({"model": HoldsASparseBuffer}, "cannot be checked"),
        ({"makes": [SavesItsCount]}, "SavesItsCount follows it"),
        ({"model": CountsInAMetric}, "has changed"),
        ({"makes": [CountsBatches]}, "CountsBatches follows it"),
        pytest.param({"makes": [averaging, CountsBatches]}, "CountsBatches follows it", marks=needs_lightning_2_6),
    ],
    ids=[
        "swapped weights",
        "scheduler",
        "unreadable",
        "callback hook",
        "persistent metric",
        "callback state",
        "averaged",
    ],
)
def test_a_validation_that_the_checkpoint_would_show_runs_to_its_end(
    rows_validated_before_the_save, caplog, arguments, reason
):
    assert rows_validated_before_the_save(**arguments) == VALIDATION_ROWS
    assert reason in caplog.text


def test_a_validation_inside_an_accumulation_window_runs_to_its_end(rows_validated_before_the_save):
    assert rows_validated_before_the_save(accumulate_grad_batches=3) == VALIDATION_ROWS


def test_looking_for_changes_leaves_deepspeeds_master_weights_alone(rows_validated_before_the_save):
    flags = {"strategy": "deepspeed_stage_2", "precision": "bf16-mixed"} | TWO_RANKS
    assert rows_validated_before_the_save(makes=[HalvesAndRestoresWeights], **flags) == VALIDATION_ROWS


def test_a_validation_that_a_callback_starts_runs_to_its_end(rows_validated_before_the_save):
    assert rows_validated_before_the_save(makes=[ValidatesFirst]) == VALIDATION_ROWS


@needs_lightning_2_6
@pytest.mark.parametrize(
    ("call", "hook", "batches"), [(2, "on_validation_batch_start", 2), (4, "on_train_batch_end", 0)]
)
def test_a_validation_that_the_clock_made_due_is_still_owed(rows_validated_before_the_save, call, hook, batches):
    timed = {"val_check_interval": {"hours": 1}, "makes": [MakesValidationDueByTheClock]}
    assert rows_validated_before_the_save(call, hook, **timed) == batches * BATCH
    assert len(noted("evaluated")[0]) == batches * BATCH + VALIDATION_ROWS


def test_ranks_may_make_unequal_numbers_of_steps_from_an_iterator():
    trainer = fit(model=TakesItsOwnBatches, max_epochs=1, val_check_interval=1.0, **TWO_RANKS)
    trainer.validate(trainer.lightning_module, DataLoader(rows(VALIDATION_ROWS), BATCH))
    assert sorted(row for of_rank in noted("evaluated") for row in of_rank) == sorted([*range(VALIDATION_ROWS)] * 2)


class LogsAMetric(Noisy):
    def __init__(self):
        super().__init__()
        self.seen = SumMetric()

    def on_validation_batch_end(self, *_):
        self.seen.update(1)
        self.log("seen", self.seen)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen by hooks"] = [self.training, self.trainer.training, self.seen.update_count]


def test_the_checkpoint_is_that_of_a_signal_just_before_the_validation():
    def saved(event):
        with pytest.raises(Preempted):
            fit(event, model=LogsAMetric)
        checkpoint = torch.load(next(Path().glob("preempted-*")))
        return checkpoint["loops"], checkpoint["seen by hooks"], checkpoint["rankwise"]["data"]["trainer"]

    assert saved(Event("SIGTERM", 2, hook="on_validation_batch_start")) == elsewhere(saved, Event("SIGTERM", 4))
