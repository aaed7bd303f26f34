"""Ranks that read the same rows, as those of a tensor-parallel model do, count them once."""

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

import rankwise
from tests.flags import QUIET, SPAWNED
from tests.tasks import OneLayer

ROWS = torch.arange(1.0, 10.0)


class Pairs(rankwise.Strategy):
    @property
    def data_replica(self):
        return self.collective.rank // 2, self.collective.size // 2


class Counting(OneLayer):
    def __init__(self):
        super().__init__()
        self.seen, self.tested = torchmetrics.SumMetric(), torchmetrics.SumMetric()

    def training_step(self, batch):
        self.seen.update(batch)
        self.log("seen", self.seen, on_step=False, on_epoch=True)
        self.log("rows", float(len(batch)), reduce_fx="sum", sync_dist=True, on_step=False, on_epoch=True)
        return self(batch)

    def on_train_batch_end(self, outputs, batch, index):
        self.seen.update(batch)

    def test_step(self, batch):
        self.tested.update(batch)
        self.log("tested", self.tested)
        self.log("rows", float(len(batch)), reduce_fx="sum", sync_dist=True)
        self.log("mean", batch.mean(), sync_dist=True)

    def predict_step(self, batch):
        return batch


@pytest.mark.parametrize("devices", [2, 4])
def test_a_trainer_counts_each_row_once(devices):
    trainer = rankwise.Trainer(strategy=Pairs(), devices=devices, max_epochs=1, **SPAWNED, **QUIET)

    trainer.fit(Counting(), DataLoader(ROWS[:8], 2))
    trained = {name: value.item() for name, value in trainer.callback_metrics.items()}
    (tested,) = trainer.test(Counting(), DataLoader(ROWS, 2), verbose=False)
    predicted = trainer.predict(Counting(), DataLoader(ROWS, 2))

    assert trained == {"seen": 2 * 36, "rows": 8}
    assert tested == {"tested": 45, "rows": 9, "mean": 5}
    assert torch.cat(predicted).tolist() == ROWS.tolist()


def count_and_name_groups(strategy):
    rows = sum(len(batch) for batch in strategy.shard(DataLoader(ROWS, 2), train=False) if not strategy.is_filler)
    seen = torchmetrics.SumMetric()
    for batch in strategy.shard(DataLoader(ROWS[:8], 2)):
        seen.update(batch)
    groups = [
        group.gather_objects(strategy.rank) for group in (strategy.context.data_parallel, strategy.context.replica)
    ]
    return strategy.reduce(rows, "sum"), seen.compute().item(), strategy.gather_objects(groups)


def test_so_does_a_plain_loop():
    strategy = rankwise.connect(strategy=Pairs(), devices=4, **SPAWNED)

    rows, seen, groups = strategy.launch(count_and_name_groups)

    assert (rows, seen) == (9, 36)
    assert groups == [[[0, 2], [0, 1]], [[1, 3], [0, 1]], [[0, 2], [2, 3]], [[1, 3], [2, 3]]]
