"""A signal during a fit's validation does not wait for its end, unless the checkpoint would be the worse for it."""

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
needs_averaging = pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="new in Lightning 2.6")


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


def averaging():
    return pl.callbacks.WeightAveraging()


def fit(*callbacks, model=Noisy, makes=(), workers=0, seed=0, **flags):
    torch.manual_seed(seed)
    module = model()
    trainer = make_trainer(*callbacks, *(make() for make in makes), **{"val_check_interval": 4} | flags)
    validation = DataLoader(rows(VALIDATION_ROWS), BATCH, num_workers=workers, persistent_workers=workers > 0)
    trainer.fit(module, DataLoader(rows(), BATCH, shuffle=True), validation)
    torch.save(module.state_dict(), "weights.pt")


@pytest.fixture
def rows_validated_before_the_save(tmp_path, monkeypatch):
    """Signal in a validation batch, requeue, and check that the job ends as an unbroken one does."""
    scheduler = Scheduler(tmp_path, monkeypatch)

    def run(call=2, **arguments):
        scheduler.start(job=41)
        elsewhere(fit, **arguments)
        last_rank = arguments.get("devices", 1) - 1
        with pytest.raises(Preempted):
            fit(Event("SIGUSR1", call, last_rank, "on_validation_batch_start"), **arguments)
        validated = sum(map(len, noted("evaluated")))
        scheduler.start(job=41, requeues=1)
        fit(seed=1, **arguments)
        assert trained_rows() == EVERY_ROW
        assert_bit_equal(weights(), weights("unbroken"))
        return validated

    return run


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_3"])
@pytest.mark.parametrize("makes", [[], pytest.param([averaging], marks=needs_averaging)], ids=["plain", "averaged"])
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
        ({"makes": [SwapsWeights]}, "state_dict has changed"),
        ({"model": CountsInAMetric}, "state_dict has changed"),
        ({"makes": [CountsBatches]}, "CountsBatches follows it"),
        pytest.param({"makes": [averaging, CountsBatches]}, "CountsBatches follows it", marks=needs_averaging),
    ],
    ids=["swapped weights", "persistent metric", "callback state", "averaged"],
)
def test_a_validation_that_the_checkpoint_would_show_runs_to_its_end(
    rows_validated_before_the_save, caplog, arguments, reason
):
    assert rows_validated_before_the_save(**arguments) == VALIDATION_ROWS
    assert reason in caplog.text


def test_a_validation_inside_an_accumulation_window_runs_to_its_end(rows_validated_before_the_save):
    assert rows_validated_before_the_save(accumulate_grad_batches=3) == VALIDATION_ROWS
