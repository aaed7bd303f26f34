"""Models that change mid-run, or whose backward pass is unusual, get one process's result or an error that says why."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import rankwise
from tests.strategies.jobs import Outcomes, Task, loader, trainer


class AddsALayer(Task):
    extra = nn.Identity()

    def training_step(self, batch):
        return super().training_step(self._modules.get("extra", self.extra)(batch))

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            torch.manual_seed(self.global_rank)
            self._modules["extra"] = layer = nn.Linear(5, 5)
            self.trainer.optimizers[0].add_param_group({"params": list(layer.parameters())})


class AddsALayerAndStepsByHand(AddsALayer):
    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


class ReplacesALayer(Task):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[2] = nn.Linear(7, 5)


class ReplacesTheOptimizer(Task):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.optimizers = [torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.5)]


class Prodigy(torch.optim.SGD):
    """Known by its name to need all gradients."""


class SwitchesToProdigy(Task):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.optimizers = [Prodigy(self.parameters())]


class FillsABuffer(Task):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def training_step(self, batch):
        self.mean = batch.mean(0) if self.global_step > 2 else None
        return super().training_step(batch)


class GrowsACache(Task):
    persistent = False

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(2.0), persistent=self.persistent)
        self.register_buffer("constant", torch.ones(3))

    def training_step(self, batch):
        if len(self.table) < (length := 2 + self.global_step * (1 + self.global_rank)):
            self.table = torch.arange(float(length))
        return super().training_step(batch * self.table[1])


class GrowsASavedBuffer(GrowsACache):
    persistent = True


class KeepsStatistics(Task):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5, affine=False)
        for name in ("early", "late", "steps"):
            self.register_buffer(name, torch.zeros(5))

    def training_step(self, batch):
        self.early.data.add_(batch.sum(0))
        self.steps += 1
        if self.global_step > 2:
            self.late += batch.sum(0)
        return super().training_step(self.norm(batch))


class SumsSparseTables(Task):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Embedding(4, 5, sparse=True), nn.Embedding(4, 5, sparse=True)

    def training_step(self, batch):
        index = batch[:, :4].argmax(1)
        return super().training_step(self.first(index) + self.second(index))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class LooksUpSparsely(Task):
    def training_step(self, batch):
        rows = nn.functional.embedding(batch.argmax(1), self.net[2].weight, sparse=True)
        return (rows * self.net[0](batch)).square().mean() + self.net[2].bias.sum()


class TiesASparseTable(SumsSparseTables):
    def training_step(self, batch):
        return super().training_step(batch) + self.first.weight.square().mean()


class RecomputesTwice(Task):
    def training_step(self, batch):
        batch = batch.requires_grad_()
        for _ in range(2):
            batch = checkpoint(self.net, batch, use_reentrant=True)
        return batch.square().mean()


class RecomputesLater(Task):
    def training_step(self, batch):
        hidden = self.net[0](batch)
        for _ in range(2):
            last = self.net[2]
            rows = checkpoint(last, hidden, use_reentrant=True) if self.global_step else last(hidden)
            hidden = hidden + rows.mean(1, keepdim=True)
        return hidden.square().mean()


class PenalisesGradients(Task):
    def training_step(self, batch):
        output = self.net(batch.requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), batch, create_graph=True)
        return output.square().mean() + slope.square().mean()


class HooksAParameter(Task):
    def __init__(self):
        super().__init__()
        self.net[0].weight.register_hook(lambda gradient: gradient * 0.5)
        self.net[2].bias.is_fixed = True

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if not hasattr(each, "is_fixed")], 0.1)


def fit(kind, strategy):
    task, run = kind(), trainer(strategy)
    run.fit(task, loader(run.world_size))
    moments = run.strategy.optimizer_state(run.optimizers[0])["state"] if kind is ReplacesTheOptimizer else {}
    return {name: each.detach() for name, each in task.named_parameters()}, moments


WORK = [
    *((AddsALayer, engine) for engine in ("ddp", "ddp_sharded", "deepspeed_stage_2")),
    *((ReplacesTheOptimizer, engine) for engine in ("ddp", "fsdp", "ddp_sharded")),
    *((GrowsACache, engine) for engine in ("ddp", "fsdp")),
    *((kind, "ddp") for kind in (GrowsASavedBuffer, SumsSparseTables, RecomputesTwice, PenalisesGradients)),
    (RecomputesTwice, "ddp_find_unused_parameters_true"),
    (HooksAParameter, "ddp"),
    (AddsALayerAndStepsByHand, "ddp"),
]
REFUSED = {
    (AddsALayer, "fsdp"): r"extra\.weight, extra\.bias",
    (ReplacesALayer, "ddp"): r"replaced, removed or resized net\.2\.weight, net\.2\.bias",
    (ReplacesTheOptimizer, "deepspeed_stage_2"): "optimizer was replaced",
    (SwitchesToProdigy, "ddp_sharded"): "Prodigy needs them whole",
    (RecomputesLater, "ddp"): "use_reentrant=False",
    (LooksUpSparsely, "ddp"): "sparse=True",
    (TiesASparseTable, "ddp"): "sparse=True",
}


@pytest.fixture(scope="module")
def outcomes():
    return Outcomes([(fit, *each) for each in (*WORK, (KeepsStatistics, "ddp"), (FillsABuffer, "ddp"), *REFUSED)])


@pytest.mark.parametrize(("kind", "strategy"), WORK)
def test_gives_the_result_of_stock_lightning_in_one_process(outcomes, kind, strategy):
    (weights, moments), (others, _) = outcomes[fit, kind, strategy]

    torch.testing.assert_close((weights, moments), fit(kind, None), atol=1e-6, rtol=0)
    torch.testing.assert_close(others, weights, atol=0, rtol=0)


@pytest.mark.parametrize(("kind", "strategy"), REFUSED)
def test_is_refused_by_name(outcomes, kind, strategy):
    with pytest.raises(rankwise.ConfigurationError, match=REFUSED[kind, strategy]):
        outcomes[fit, kind, strategy]


def test_buffers_that_lose_other_ranks_values_are_named_once(outcomes):
    heard = [line for line in outcomes.warnings(fit, KeepsStatistics, "ddp").splitlines() if "the buffer" in line]

    assert [line.split("the buffer ")[1].split(", and")[0] for line in heard] == ["early", "late"]
    assert "values for the buffer mean" in outcomes.warnings(fit, FillsABuffer, "ddp")
    assert "buffer table has different shapes" in outcomes.warnings(fit, GrowsASavedBuffer, "ddp")
    assert "buffer" not in outcomes.warnings(fit, GrowsACache, "ddp")
