"""``self.log(sync_dist=True)``: matched by name, reduced over the ranks that logged, and seen reduced by everyone."""

import csv
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

import rankwise
from rankwise.collectives.by_name import Contribution, NamedReducer
from tests.tasks import Line


class Logging(Line):
    """Each batch is one number: rank r of 2 gets r, r + 2, r + 4."""

    def __init__(self):
        super().__init__(width=1)
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, row):
        calls = [(f"row_{op}", row, {"reduce_fx": op}) for op in ("mean", "sum", "min", "max")]
        calls.append(("weighted", row, {"batch_size": 1 + 2 * self.global_rank}))
        if self.global_rank == 1:
            calls = [("only_rank_1", row, {}), *reversed(calls)]
        for name, value, options in calls:
            self.log(name, value, sync_dist=True, on_step=True, on_epoch=True, **options)
        self.log("unsynced", row)
        shown = {"prog_bar": self.global_rank == 0, "sync_dist": True, "on_step": True, "on_epoch": True}
        self.log("shown_on_rank_0", row, **shown)
        if self.global_rank == 0 or row > 1:
            self.log("rank_1_joins_late", row, **shown)
        self.mean.update(row)
        self.log("metric", self.mean, on_step=False, on_epoch=True, prog_bar=True)
        return self.weight * row

    def on_train_batch_end(self, outputs, row, batch_idx):
        self.log("late", row, sync_dist=True)

    def on_train_epoch_end(self):
        self.log("at_epoch_end", float(self.global_rank), sync_dist=True)

    def validation_step(self, row):
        self.log("val", row, sync_dist=True, on_step=True, on_epoch=True)
        self.log("val_for_rank_0s_logger", row, sync_dist=True, on_step=True, logger=self.global_rank == 0)


class Watcher(pl.callbacks.Checkpoint):
    """Runs where ModelCheckpoint does, and keeps what every rank saw there."""

    def __init__(self):
        self.seen = {}

    def note(self, trainer, moment):
        self.seen[moment] = trainer.strategy.core.gather_objects(
            {k: float(v) for k, v in trainer.callback_metrics.items()}
        )

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.note(trainer, (trainer.current_epoch, batch_idx))

    def on_train_epoch_end(self, trainer, module):
        self.note(trainer, (trainer.current_epoch, "end"))

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state


@pytest.fixture(scope="module", params=[True, False], ids=["shared memory", "gloo"])
def run(request, tmp_path_factory):
    watcher, logger = Watcher(), CSVLogger(tmp_path_factory.mktemp("logs"))
    trainer = rankwise.Trainer(
        strategy="ddp_spawn",
        accelerator="cpu",
        devices=2,
        max_epochs=2,
        callbacks=[watcher],
        logger=logger,
        log_every_n_steps=1,
        timeout=60,
        shared_memory=request.param,
    )
    trainer.fit(Logging(), DataLoader(torch.arange(6.0)), DataLoader(torch.arange(5.0)))
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    return watcher.seen, lambda name: [float(row[name]) for row in rows if row[name]]


@pytest.mark.parametrize("epoch", [0, 1])
def test_callbacks_on_every_rank_see_the_steps_reductions(run, epoch):
    expected = {"row_mean": 2.5, "row_sum": 5, "row_min": 2, "row_max": 3, "weighted": 2.75, "only_rank_1": 3}

    for rank, seen in enumerate(run[0][epoch, 1]):
        assert {name: seen[f"{name}_step"] for name in expected} == expected
        assert seen["unsynced"] == 2 + rank


@pytest.mark.parametrize("epoch", [0, 1])
def test_monitoring_callbacks_on_every_rank_see_the_epochs_reductions(run, epoch):
    expected = {
        "row_mean": 2.5,
        "row_sum": 15,
        "row_min": 0,
        "row_max": 5,
        "weighted": 2.75,
        "only_rank_1": 3,
        "val": 2,
    }

    for seen in run[0][epoch, "end"]:
        assert {name: seen[f"{name}_epoch"] for name in expected} == expected
        assert (seen["metric"], seen["at_epoch_end"]) == (2.5, 0.5)


def test_loggers_get_reduced_values(run):
    column = run[1]

    assert column("row_mean_step") == column("late") == [0.5, 2.5, 4.5] * 2
    assert column("only_rank_1_step") == [1, 3, 5] * 2
    assert column("val_step") == [0.5, 2.5, 4] * 2


def test_a_name_is_one_name_however_each_rank_shows_it(run):
    for seen in run[0][0, "end"]:
        assert (seen["shown_on_rank_0_epoch"], seen["rank_1_joins_late_epoch"]) == pytest.approx((2.5, 2.8))
    assert run[1]("shown_on_rank_0_step") == [0.5, 2.5, 4.5] * 2
    assert run[1]("val_for_rank_0s_logger_step") == [0.5, 2.5, 4] * 2


class CountsCollectives(Logging):
    def on_train_batch_start(self, batch, batch_idx):
        segment = self.trainer.strategy.core.collective.shared.segment
        if batch_idx == 2:
            self.meetings, meet = 0, segment.meet

            def counted():
                self.meetings += 1
                meet()

            segment.meet = counted
        if batch_idx == 3:
            self.log("meetings", float(self.meetings))

    def training_step(self, row):
        self.log_dict({f"metric{index}": row for index in range(10)}, sync_dist=True)
        return self.weight * row

    on_train_batch_end = pl.LightningModule.on_train_batch_end


def test_a_step_with_ten_metrics_makes_three_collectives():
    trainer = rankwise.Trainer(strategy="ddp_spawn", accelerator="cpu", devices=2, max_epochs=1, logger=False)

    trainer.fit(CountsCollectives(), DataLoader(torch.arange(12.0)))

    assert trainer.callback_metrics["meetings"] == 3  # gradients, metrics and the stop flags


class OffTheHost:
    """A collective whose device does not call itself the CPU, so that the accelerator's path runs on CPU tensors."""

    class Device(str):
        type = "cuda"

    def __init__(self, collective):
        self.reduce_, self.gather_objects = collective.reduce_, collective.gather_objects
        self.reduce_numbers = collective.reduce_numbers
        self.is_known_equal, self.device = collective.is_known_equal, self.Device("cpu")


def reduce_both_ways(strategy):
    value = torch.tensor(strategy.rank + 1.0)
    own = {op: Contribution(value, op, weight=strategy.rank + 1) for op in ("mean", "sum", "min", "max")}
    own[f"only{strategy.rank}"] = Contribution(value)
    reducers = (NamedReducer(strategy.collective), NamedReducer(OffTheHost(strategy.collective)))
    return [{name: value.item() for name, value in reducer.reduce(own).items()} for reducer in reducers]


def test_values_on_an_accelerator_reduce_like_those_on_the_cpu():
    expected = {"mean": 14 / 6, "sum": 6, "min": 1, "max": 3, "only0": 1, "only1": 2, "only2": 3}

    results = rankwise.connect(strategy="ddp_spawn", accelerator="cpu", devices=3).launch(reduce_both_ways)

    assert results == [pytest.approx(expected)] * 2


class LogsWithAGroup(Logging):
    def test_step(self, row):
        self.mean.update(row)
        self.log("metric", self.mean, sync_dist=True, sync_dist_group=torch.distributed.group.WORLD)
        self.log("tensor", row, sync_dist=True, sync_dist_group=torch.distributed.group.WORLD)


def test_values_logged_with_a_group_of_the_users_are_reduced():
    trainer = rankwise.Trainer(strategy="ddp_spawn", accelerator="cpu", devices=2, logger=False, timeout=60)
    assert trainer.test(LogsWithAGroup(), DataLoader(torch.arange(6.0))) == [{"metric": 2.5, "tensor": 2.5}]
