import os
from dataclasses import dataclass
from functools import partial

import lightning.pytorch as pl
import numpy
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset

import rankwise
from rankwise.errors import ConfigurationError
from rankwise.strategies.ddp2.rows import Split
from tests.flags import QUIET, SPAWNED
from tests.strategies.sharded_training import assert_same, on_ranks, on_two_nodes, seeded, sgd
from tests.tasks import OneLayer, Task


def pairs(count):
    return TensorDataset(*torch.randn(2, count, 5, generator=torch.Generator().manual_seed(1)))


class Towers(Task):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(5, 3), nn.Linear(5, 3)
        self.scale = nn.Parameter(torch.tensor(1.5))  # used only once the rows are joined

    def forward(self, batch):
        left, right = self.left(batch[0]), self.right(batch[1])
        return {"left": left, "right": right, "penalty": left.square().mean()}

    def contrast(self, outputs):
        logits = outputs["left"] @ outputs["right"].T * self.scale
        return functional.cross_entropy(logits, torch.arange(len(logits))) + 0.1 * outputs["penalty"]

    def training_step_end(self, outputs):
        return self.contrast(outputs)

    configure_optimizers = sgd


def contrastive_reference(rows, nodes=1):
    """One process: each node's rows are contrasted among themselves, and the nodes' losses are averaged."""
    model = seeded(Towers)
    optimizer = sgd(model)
    for start in range(0, len(rows), nodes):
        batches = rows[start : start + nodes]
        (sum(model.contrast(model(batch)) for batch in batches) / nodes).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def contrastive_loop(strategy, count, batch_size):
    model, optimizer = strategy.setup(partial(seeded, Towers), sgd)
    for batch in strategy.shard(DataLoader(pairs(count), batch_size)):
        strategy.backward(model.contrast(strategy.gather_outputs(model(batch))))
        strategy.step(optimizer)
    return model.state_dict()


def trainer(strategy="dp", devices=3, **flags):
    flags = SPAWNED | QUIET | {"max_epochs": 1} | flags
    return rankwise.Trainer(strategy=strategy, devices=devices, **flags)


def test_a_contrastive_loss_with_uneven_shares_and_fewer_rows_than_devices():
    loader = DataLoader(pairs(16), 7)  # 3 + 2 + 2 rows, twice, then 1 + 1 + 0
    expected = contrastive_reference(list(loader))
    assert_same(on_ranks("dp", contrastive_loop, 16, 7, devices=3), [expected] * 3)
    model = seeded(Towers)
    trainer().fit(model, loader)
    assert_same(model.state_dict(), expected)


class Recording(Towers):
    def training_step(self, batch):
        return self(batch) | {"rows": batch}

    def training_step_end(self, outputs):
        self.seen.append(outputs["rows"])
        return self.contrast(outputs)

    def on_train_start(self):
        self.seen = []

    def on_train_end(self):
        torch.save(self.seen, f"seen{self.global_rank}.pt")


def run_node():
    flags = {"accelerator": "cpu", "devices": 2, "num_nodes": 2, "timeout": 60}
    return rankwise.connect(strategy="ddp2", launcher="fork", **flags).launch(both_loops, flags)


def both_loops(strategy, flags):
    plain = contrastive_loop(strategy, 24, 5)
    strategy.detach()
    model = seeded(Recording)
    fitting = rankwise.Trainer(strategy="ddp2", max_epochs=1, **QUIET, **flags)
    fitting.fit(model, DataLoader(pairs(24), 5))
    scored = seeded(Scored)
    metrics = fitting.test(scored, DataLoader(pairs(13), 3), verbose=False)
    return plain, model.state_dict(), metrics, torch.cat(fitting.predict(scored, DataLoader(pairs(13), 3)))


def test_two_nodes_of_two_devices_equal_one_process():
    nodes = on_two_nodes(run_node)

    seen = [torch.load(f"seen{rank}.pt") for rank in range(4)]
    assert_same(seen[1::2], seen[::2], 0)
    batches = [batch for step in zip(seen[0], seen[2], strict=True) for batch in step]
    assert [len(batch[0]) for batch in batches] == [5, 5, 5, 5, 2, 2]
    assert sorted(torch.cat([batch[0] for batch in batches]).tolist()) == sorted(pairs(24).tensors[0].tolist())
    expected = contrastive_reference(batches, nodes=2)
    for plain, fitted, metrics, predictions in nodes:
        assert_same([plain, fitted], [expected, expected])
        assert_same((metrics, predictions), true_scores(13))


class Regression(OneLayer):
    """No step_end hook: a mean over each rank's own rows."""

    def __init__(self):
        super().__init__(5, 5)
        self.rows = torchmetrics.SumMetric()

    def forward(self, batch):
        return functional.mse_loss(self.layer(batch[0]), batch[1])

    def training_step(self, batch):
        self.rows.update(len(batch[0]))
        self.log("loss", loss := self(batch), on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        self.log("rows", self.rows.compute())

    def on_train_end(self):
        assert "rows" in self.trainer.callback_metrics  # also where the last batch left the rank without a row

    configure_optimizers = sgd


class ManualRegression(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


@pytest.mark.parametrize("make_model", [Regression, ManualRegression])
def test_without_a_hook_each_share_counts_by_its_rows(make_model):
    results = []
    for each in (pl.Trainer(accelerator="cpu", max_epochs=1, **QUIET), trainer()):
        model = seeded(make_model)
        each.fit(model, DataLoader(pairs(16), 7))
        results.append((model.state_dict(), each.callback_metrics))
    assert_same(results[1], results[0])


class Scored(OneLayer):
    """Counts every row twice over: in the step, on shares, and in the hook, on the node's batch."""

    def __init__(self):
        super().__init__(5, 1)
        self.in_step, self.in_hook = torchmetrics.SumMetric(), torchmetrics.SumMetric()
        self.listed = torchmetrics.CatMetric()

    def predict_step(self, batch):
        return self.layer(batch[0]).flatten()

    def test_step(self, batch):
        scores = self.predict_step(batch)
        self.in_step.update(scores)
        self.log("step mean", scores.mean(), sync_dist=True)
        self.log("step sum", scores.sum(), sync_dist=True, reduce_fx="sum")
        return scores

    def test_step_end(self, scores):
        self.in_hook.update(scores)
        self.listed.update(scores)
        self.log("hook mean", scores.mean(), sync_dist=True)
        self.log("hook sized mean", scores.mean(), sync_dist=True, batch_size=len(scores))
        self.log("hook sum", scores.sum(), sync_dist=True, reduce_fx="sum")

    def on_test_epoch_end(self):
        totals = {"step": self.in_step.compute(), "hook": self.in_hook.compute(), "list": self.listed.compute().sum()}
        self.log_dict({f"{name} metric sum": total for name, total in totals.items()})


def true_scores(count):
    scores = seeded(Scored).predict_step(pairs(count).tensors).detach()
    means = dict.fromkeys(["step mean", "hook mean", "hook sized mean"], scores.mean().item())
    sums = ["step sum", "hook sum", "step metric sum", "hook metric sum", "list metric sum"]
    return [means | dict.fromkeys(sums, scores.sum().item())], scores


def test_metrics_and_predictions_count_each_row_once():
    loader, evaluating = DataLoader(pairs(9), 4), trainer()
    metrics = evaluating.test(seeded(Scored), loader, verbose=False)
    predictions = evaluating.predict(seeded(Scored), loader)
    assert [len(each) for each in predictions] == [4, 4, 1]
    assert_same((metrics, torch.cat(predictions)), true_scores(9))


class Noisy(Dataset):
    """Each rank would draw other numbers."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"noise": numpy.float32(os.getpid()), "name": f"row {index}"}


def joined_kinds(strategy):
    found = []
    for batch in strategy.shard(DataLoader(Noisy(), 3), train=False):
        rows = len(batch["name"])
        outputs = batch | {"count": torch.tensor(rows), "mean": float(rows), "array": numpy.ones((rows, 2)), "tag": "x"}
        found.append((strategy.is_filler, strategy.gather_outputs(outputs)))
    return os.getpid(), found


def test_ranks_split_one_batch_and_every_kind_of_output_is_joined():
    (first_pid, first), (_, second) = on_ranks("dp", joined_kinds)
    assert [filler for filler, _ in first + second] == [False, False, False, True]
    for (_, full), (_, last) in (first, second):
        assert full["noise"].tolist() == [first_pid] * 3
        assert (full["name"], last["name"]) == (["row 0", "row 1", "row 2"], ["row 3"])
        assert (full["count"], last["count"], full["mean"], last["mean"]) == (3, 1, (2 * 2 + 1 * 1) / 3, 1)
        assert (full["array"].shape, last["array"].shape, full["tag"]) == ((3, 2), (1, 2), "x")


@dataclass
class Record:
    values: torch.Tensor
    names: tuple
    image_size: list
    weight: torch.Tensor


def test_shares_are_consecutive_rows_and_constants_stay():
    batch = Record(torch.arange(5), tuple("abcde"), [32, 32], torch.tensor(0.5))
    shares = [Split.of(batch, 3).share(batch, rank) for rank in range(3)]
    assert [(share.values.tolist(), "".join(share.names)) for share in shares] == [
        ([0, 1], "ab"),
        ([2, 3], "cd"),
        ([4], "e"),
    ]
    assert all(share.image_size == [32, 32] and share.weight == 0.5 for share in shares)


@pytest.mark.parametrize(
    ("batch", "message"), [([torch.ones(4), torch.ones(3)], r"have \[3, 4\] rows"), (object(), "with no tensor")]
)
def test_a_batch_without_clear_rows_is_refused(batch, message):
    with pytest.raises(ConfigurationError, match=message):
        Split.of(batch, 2)


def similarities_too_early(strategy):
    for left, right in strategy.shard(DataLoader(pairs(3), 3), train=False):
        strategy.gather_outputs(left @ right.T)


def test_outputs_that_do_not_join_are_refused():
    with pytest.raises(ConfigurationError, match="cannot be joined along the first dimension"):
        on_ranks("dp", similarities_too_early)


def test_dp_refuses_several_nodes(monkeypatch):
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "NODE_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigurationError, match="runs on one node"):
        rankwise.connect(strategy="dp", accelerator="cpu", devices=2, num_nodes=2)
