"""The Trainer's loaders on several ranks: training, evaluation and prediction."""

import warnings
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric
from torchmetrics.classification import BinaryAUROC

import rankwise
from rankwise.errors import RankFailedError
from tests.data.rows import Buckets, Rows, Stream, flags, flat, ids, seed, steps
from tests.flags import QUIET
from tests.tasks import OneLayer


def trainer_on(devices, strategy="ddp", **options):
    return rankwise.Trainer(**flags(devices, strategy), **(QUIET | options))


def by_rank(name, devices):
    return [torch.load(f"{name}.{rank}") for rank in range(devices)]


class RankStream(Stream):
    """Rank 0 has no rows, rank 1 has two, rank 2 four."""

    def __iter__(self):
        rank = torch.distributed.get_rank()
        return iter(range(10 * rank, 12 * rank))


class Evaluated(pl.LightningModule):
    def __init__(self, gathers=True):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 5), nn.Linear(5, 1))
        self.means = nn.ModuleList(MeanMetric() for _ in range(3))
        self.aurocs = nn.ModuleList(BinaryAUROC() for _ in range(3))
        self.gathers = gathers
        self.kept = [[], [], []]

    def test_step(self, rows, _, dataloader_idx=0):
        self.net(rows[:, None].float())
        if self.gathers:
            self.all_gather(rows)
        self.means[dataloader_idx](rows.float())
        self.aurocs[dataloader_idx].update(rows / 30, (rows % 3 == 1).long())
        self.log("logged", rows.float().mean(), sync_dist=True)
        self.log_dict({"mean": self.means[dataloader_idx], "auroc": self.aurocs[dataloader_idx]})
        if not self.trainer.strategy.is_filler:
            self.kept[dataloader_idx] += rows.tolist()

    def on_test_epoch_end(self):
        torch.save(self.kept, f"kept.{self.global_rank}")

    def predict_step(self, rows, _, dataloader_idx=0):
        self.net(rows[:, None].float())
        return rows


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_3", "dp"])
def test_logged_means_and_torchmetrics_count_each_row_once(strategy):
    loaders = [DataLoader(Rows(11), 2), DataLoader(Rows(2), 2)]
    expected = [list(range(11)), [0, 1]]
    if strategy != "dp":  # which gives all ranks of a node the same stream
        loaders.append(DataLoader(RankStream([])))
        expected.append([10, 11, 20, 21, 22, 23])
    results = trainer_on(3, strategy).test(Evaluated(), loaders, verbose=False)
    for number, (rows, result) in enumerate(zip(expected, results, strict=True)):
        assert sorted(flat(kept[number] for kept in by_rank("kept", 3))) == rows
        values = torch.tensor(rows)
        mean, auroc = float(values.float().mean()), float(BinaryAUROC()(values / 30, (values % 3 == 1).long()))
        found = [result[f"{name}/dataloader_idx_{number}"] for name in ("logged", "mean", "auroc")]
        assert found == pytest.approx([mean, mean, auroc])


class Writer(pl.callbacks.BasePredictionWriter):
    def __init__(self):
        super().__init__("batch_and_epoch")
        self.batches = []

    def write_on_batch_end(self, trainer, module, prediction, indices, *_):
        self.batches.append((prediction.tolist(), indices))

    def write_on_epoch_end(self, trainer, module, predictions, indices):
        own = [ids(loader) for loader in predictions], indices, self.batches
        torch.save(own, f"written.{trainer.global_rank}")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_predictions_are_one_processs_and_writers_get_true_indices(strategy):
    loaders = [
        DataLoader(Rows(13), 3, drop_last=True),
        DataLoader(Rows(1)),
        DataLoader(Rows(7), batch_sampler=Buckets(7)),
    ]
    predictions = trainer_on(3, strategy, callbacks=[Writer()]).predict(Evaluated(), loaders)
    assert [ids(loader) for loader in predictions] == [ids(torch.arange(13).split(3)), [[0]], list(Buckets(7))]
    written = by_rank("written", 3)
    for own, indices, batches in written:
        assert own == indices
        assert batches == [(batch, batch) for batch in flat(own)]
    assert sorted(flat(flat(own[0] for own, _, _ in written))) == list(range(13))


def test_streams_are_predicted_once_whether_or_not_ranks_split_them():
    predictions = trainer_on(3).predict(Evaluated(), [DataLoader(RankStream([]), 2), DataLoader(Stream(range(3)), 2)])
    assert [ids(loader) for loader in predictions] == [[[10, 11], [20, 21], [22, 23]], [[0, 1], [2]]]


class Unpicklable(Evaluated):
    def predict_step(self, rows, _):
        return lambda: rows


def test_predictions_can_stay_where_they_are():
    own = trainer_on(2, gather_predictions=False).predict(Evaluated(), DataLoader(Rows(5), 2))
    assert ids(own) == [[0, 1], [4]]
    assert trainer_on(2).predict(Unpicklable(), DataLoader(Rows(5), 2), return_predictions=False) is None


class Trained(OneLayer):
    def __init__(self):
        super().__init__()
        self.seen, self.peeked = [], None

    def on_train_start(self):
        if self.trainer.is_global_zero and self.trainer.val_dataloaders is not None:
            loader = self.trainer.val_dataloaders
            self.peeked = isinstance(loader, DataLoader), loader.batch_size, ids(loader)

    def training_step(self, batch):
        batch = batch if isinstance(batch, dict) else {"rows": batch}
        self.seen.append({name: rows.tolist() for name, rows in batch.items()})
        return self(batch["rows"])

    def validation_step(self, batch):
        self.log("row", batch.float().mean(), sync_dist=True)

    def on_train_end(self):
        torch.save((self.seen, self.peeked), f"seen.{self.global_rank}")


def several_loaders(size):
    generator = torch.Generator().manual_seed(1)
    loaders = {
        "rows": DataLoader(Rows(24), size, shuffle=True, generator=generator),
        "short": DataLoader(Rows(12), size, shuffle=True),
    }
    return CombinedLoader(loaders, "max_size_cycle")


def test_a_combined_loader_gives_the_steps_of_stock_lightning_on_one_process():
    seed(0)
    trainer = trainer_on(2, max_epochs=2)
    trainer.fit(Trained(), several_loaders(3), DataLoader(Rows(9), 2))
    ranks = by_rank("seen", 2)
    seed(0)
    pl.Trainer(accelerator="cpu", max_epochs=2, **QUIET).fit(
        alone := Trained(), several_loaders(6), DataLoader(Rows(9))
    )
    for name in ("rows", "short"):
        assert steps([[step[name] for step in seen] for seen, _ in ranks]) == [step[name] for step in alone.seen]
    assert trainer.callback_metrics["row"] == 4.0
    assert ranks[0][1] == (True, 2, [[0, 1], [4, 5], [8]])  # rank zero read its part alone, and nobody hung


def test_a_batch_sampler_is_dealt_whole_and_told_the_epoch():
    trainer_on(2, max_epochs=2).fit(Trained(), DataLoader(Rows(12), batch_sampler=Buckets(12)))
    found = flat(zip(*([step["rows"] for step in seen] for seen, _ in by_rank("seen", 2)), strict=True))
    sampler = Buckets(12)
    first = list(sampler)
    sampler.set_epoch(1)
    assert found == first + list(sampler)


class Unseeded(Trained):
    def setup(self, stage):
        seed(self.global_rank)


def test_a_look_at_a_loader_with_persistent_workers_does_not_take_it_out_of_step():
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    trainer = trainer_on(2, max_epochs=1, num_sanity_val_steps=0)
    trainer.fit(Unseeded(), DataLoader(Rows(4), 2), DataLoader(Rows(9), 2, shuffle=True, **workers))
    assert trainer.callback_metrics["row"] == 4.0


class Uneven(Trained):
    def __init__(self, sized):
        super().__init__()
        self.sized = sized

    def train_dataloader(self):
        rows = range(10 * self.global_rank, 10 * self.global_rank + 5 - 2 * self.global_rank)
        return DataLoader(list(rows) if self.sized else Stream(rows))

    def on_validation_end(self):
        Path(f"validated.{self.global_rank}.{self.global_step}").touch()


@pytest.mark.parametrize("sized", [False, True])
def test_uneven_ranks_end_each_epoch_together(sized):
    trainer = trainer_on(2, max_epochs=2, accumulate_grad_batches=2, num_sanity_val_steps=0)
    trainer.fit(Uneven(sized), val_dataloaders=DataLoader(Rows(3)))
    assert [flat(step["rows"] for step in seen) for seen, _ in by_rank("seen", 2)] == [[0, 1, 2] * 2, [10, 11, 12] * 2]
    assert sorted(path.name[10:] for path in Path().glob("validated.*")) == ["0.2", "0.4", "1.2", "1.4"]


def test_shard_streams_serves_all_loops():
    trainer, module = trainer_on(2, max_epochs=1, shard_streams=True), Trained()
    trainer.fit(module, DataLoader(Stream(range(8)), 2), DataLoader(Stream(range(9)), 2))
    assert steps([[step["rows"] for step in seen] for seen, _ in by_rank("seen", 2)]) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert trainer.callback_metrics["row"] == 4.0
    predictions = trainer_on(2, shard_streams=True).predict(Evaluated(), DataLoader(Stream(range(5)), 2))
    assert ids(predictions) == [[0, 1], [2, 3], [4]]


class FetchesItself(Evaluated):
    def test_step(self, dataloader_iter):
        rows, _, _ = next(dataloader_iter)
        self.means[0](rows.float())
        self.log("mean", self.means[0])
        self.log("logged", rows.float().mean(), sync_dist=True, batch_size=len(rows))


def test_a_step_that_fetches_for_itself_is_exact_too():
    assert trainer_on(2).test(FetchesItself(), DataLoader(Rows(9), 2), verbose=False) == [{"mean": 4.0, "logged": 4.0}]


class Failing(Trained):
    def training_step(self, batch):
        raise KeyError("the first cause")


def test_an_exception_in_a_step_is_not_masked_by_the_teardown():
    with pytest.raises(KeyError, match="the first cause"):
        trainer_on(1, max_epochs=1).fit(Failing(), DataLoader(Rows(4)))


def test_the_users_loaders_are_as_they_were_on_one_device():
    loader = DataLoader(Rows(8), 2, shuffle=True)
    attributes = dict(vars(loader))
    trainer = trainer_on(1, max_epochs=1)
    trainer.fit(Trained(), loader)
    assert trainer.train_dataloader is loader
    assert vars(loader) == attributes
    assert type(trainer.fit_loop._combined_loader) is CombinedLoader


def test_a_step_that_fetches_for_itself_may_begin_with_a_filler():
    assert trainer_on(3).test(FetchesItself(), DataLoader(Rows(2)), verbose=False) == [{"mean": 0.5, "logged": 0.5}]


class RaisesTheWarning(pl.LightningModule):
    def test_step(self, batch):
        warnings.filterwarnings("error", ".*count twice")


def test_combined_evaluation_loaders_warn_where_a_row_counts_twice():
    def evaluate(*lengths):
        loaders = CombinedLoader([DataLoader(Rows(length), 2) for length in lengths], "max_size")
        trainer_on(2).test(RaisesTheWarning(), loaders, verbose=False)

    evaluate(5, 5)
    with pytest.raises(RankFailedError, match="rows count twice"):
        evaluate(5, 12)
