"""Patterns of released libraries, in small. tests/projects runs the libraries themselves."""

import pickle
from collections import defaultdict, deque
from itertools import cycle

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError

import rankwise
from tests.data.rows import Rows, our_warnings
from tests.flags import QUIET
from tests.lightning.projects import Model, assert_same_weights, loader, on_two_ranks, stock_trainer


def trainer_in_job(strategy="ddp", **flags):
    return rankwise.Trainer(strategy=strategy, accelerator="cpu", devices=2, **QUIET | flags)


class KeepsResults(Model):
    def __init__(self, asks=False):
        super().__init__()
        self.asks, self.results = asks, []

    def test_step(self, rows):
        self.results.append(rows)
        if self.asks:
            self.results[-1] = rows[:0] if self.trainer.strategy.is_filler else rows

    predict_step = test_step


class KeepsByName(pl.Callback):
    def __init__(self):
        self.results = defaultdict(list)

    def on_test_batch_end(self, trainer, module, outputs, rows, index):
        self.results["rows"] += rows.tolist()


class KeepsTotals(Model):
    def __init__(self):
        super().__init__()
        self.count, self.sums, self.recent, self.unset = 0, {"rows": 0.0}, deque(), float("nan")
        self.register_buffer("total", torch.zeros(()))

    def test_step(self, rows):
        self.count += len(rows)
        self.sums["rows"] += rows.sum()
        self.total += rows.sum()
        self.recent.append(rows)


def own_lists():
    with our_warnings() as messages:
        trainer_in_job().test(KeepsTotals(), DataLoader(Rows(5), 2), verbose=False)
    found = {"totals": [text.split()[0].removeprefix("KeepsTotals.") for text in messages]}
    for case in ("default", "exact_lists", "asks"):
        module, callback = KeepsResults(asks=case == "asks"), KeepsByName()
        with our_warnings() as messages:
            trainer = trainer_in_job(callbacks=[callback], exact_lists=case != "default")
            trainer.test(module, DataLoader(Rows(5), 2), verbose=False)
            trainer.predict(module, DataLoader(Rows(5), 2), return_predictions=False)
        found[case] = [rows.tolist() for rows in module.results], callback.results["rows"], messages
    return found


class Zipped(DataLoader):
    """Serves two other loaders, and raises if it is read past its length."""

    def __init__(self, world_size):
        self.loaders = loader(world_size), loader(world_size, rows=16, seed=1)
        super().__init__(self.loaders[0])

    def __len__(self):
        return len(self.loaders[0])

    def __iter__(self):
        pairs = zip(self.loaders[0], cycle(self.loaders[1]), strict=True)
        return ((first[0], second[1]) for first, second in pairs)


def trained_on_zipped(trainer):
    trainer.fit(model := Model(), Zipped(trainer.world_size))
    assert trainer.train_dataloader.loaders
    return model.state_dict()


class DrawsLate(Model):
    def setup(self, stage):
        self.split = torch.randperm(9).tolist()

    def on_train_start(self):
        nn.init.xavier_normal_(self.head.weight.data)
        nn.init.uniform_(self.backbone[0].weight, -1, 1)


def seeded_first(trainer, own_draws=0):
    pl.seed_everything(0, verbose=False)
    model = DrawsLate()
    torch.rand(1 + own_draws)  # as building a model does
    trainer.fit(model, loader(trainer.world_size, shuffle=True))
    return model.state_dict(), model.split


def scenarios():
    return own_lists() | {
        "zipped": trained_on_zipped(trainer_in_job(max_epochs=2, shard_streams=True)),
        **{strategy: seeded_first(trainer_in_job(strategy, max_epochs=2)) for strategy in ("ddp", "fsdp")},
        "apart": seeded_first(trainer_in_job(max_epochs=1), own_draws=torch.distributed.get_rank()),
    }


@pytest.fixture(scope="module")
def ranks():
    results = on_two_ranks(scenarios)
    return {name: [result[name] for result in results] for name in results[0]}


def test_lists_that_count_a_filler_are_named_once_and_left_equally_long(ranks):
    first, (module, callback, messages) = ranks["default"]
    assert first == ([[0, 1], [4]] * 2, [0, 1, 4], [])
    assert (module, callback) == ([[2, 3], [4]] * 2, [2, 3, 4])
    assert [text.split()[0] for text in messages] == ["KeepsResults.results", "KeepsByName.results['rows']"]


def test_running_totals_that_count_a_filler_are_named(ranks):
    assert ranks["totals"] == [[], ["recent", "count", "sums['rows']", "total"]]


def test_exact_lists_takes_a_fillers_entries_back(ranks):
    assert ranks["exact_lists"] == [([[0, 1], [4]] * 2, [0, 1, 4], []), ([[2, 3]] * 2, [2, 3], [])]


def test_code_that_asks_about_fillers_keeps_its_lists(ranks):
    module, _, messages = ranks["asks"][1]
    assert (module, messages) == ([[2, 3], []] * 2, [])


def test_shard_streams_deals_out_a_subclass_that_makes_its_own_batches(ranks):
    assert_same_weights(ranks["zipped"][0], trained_on_zipped(stock_trainer(max_epochs=2)))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_after_seed_everything_ranks_draw_the_order_and_the_weights_of_one_process(ranks, strategy):
    weights, split = seeded_first(stock_trainer(max_epochs=2))
    for found, found_split in ranks[strategy]:
        assert_same_weights(found, weights)
        assert found_split == split


def test_ranks_whose_random_states_have_parted_are_seeded_again(ranks):
    expected = torch.randperm(9, generator=torch.Generator().manual_seed(0)).tolist()
    assert [split for _, split in ranks["apart"]] == [expected] * 2


def test_float64_leaves_a_torchmetric_the_dtype_that_stock_leaves_it():
    def dtypes(trainer_class):
        model = Model()
        model.error = MeanAbsoluteError()
        trainer_class(accelerator="cpu", devices=1, precision="64-true", max_steps=1, **QUIET).fit(model, loader())
        return model.head.weight.dtype, model.error.sum_abs_error.dtype

    assert dtypes(rankwise.Trainer) == dtypes(pl.Trainer)


def test_callbacks_can_be_pickled_after_a_fit():
    model, stopper = Model(), pl.callbacks.EarlyStopping("train_loss")
    rankwise.Trainer(accelerator="cpu", devices=1, max_epochs=1, callbacks=[stopper], **QUIET).fit(model, loader())

    assert stopper.log == model.log
    assert pickle.loads(pickle.dumps(stopper)).best_score == stopper.best_score
