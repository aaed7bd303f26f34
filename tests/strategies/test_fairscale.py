import copy
import warnings
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rankwise
from rankwise.diagnostics import activity
from rankwise.errors import ConfigurationError, RankwiseError
from rankwise.strategies import FairScale
from tests.flags import QUIET
from tests.strategies.sharded_training import (
    SCALED_BY_64,
    Net,
    OneProcess,
    assert_as_in_one_process,
    assert_same,
    batch,
    on_ranks,
    seeded,
    sgd,
    train,
    trained_weights,
)

BOTH = pytest.mark.parametrize("strategy", ["ddp_sharded", "ddp_sharded_find_unused_parameters_false"])


def scheduled_loop(strategy):
    schedulers, steps = [], []

    def make_optimizer(model):
        optimizer = sgd(model)
        optimizer.register_step_post_hook(lambda *_: steps.append(optimizer.param_groups[0]["lr"]))
        schedulers.append(torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=6))  # momentum too
        return optimizer

    model, optimizer = strategy.setup(partial(seeded, Net), make_optimizer)
    warnings.filterwarnings("error", message=".*lr_scheduler.step.*")
    for step in range(4):
        strategy.backward(model(*batch(strategy, step)))
        strategy.backward(model(*batch(strategy, step + 9)))
        strategy.step(optimizer)
        schedulers[0].step()
    return model.state_dict(), steps


@BOTH
def test_schedulers_and_hooks_on_the_users_optimizer_work(strategy):
    assert_as_in_one_process(strategy, scheduled_loop, devices=3)


def constrained_loop(strategy):
    model, optimizer = strategy.setup(partial(seeded, Net), sgd)
    for step in range(3):
        strategy.backward(model(*batch(strategy, step)))
        strategy.step(optimizer)
        for parameter in model.parameters():
            parameter.data = parameter.data.clamp(-0.3, 0.3)
    return model.state_dict()


def test_parameters_that_were_given_new_memory_are_still_shared():
    assert_as_in_one_process("ddp_sharded", constrained_loop)


class Lone(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 11)

    def forward(self, tokens, labels):
        return nn.functional.cross_entropy(self.embed(tokens), labels)


def adagrad_loop(strategy):
    model, optimizer = train(strategy, Lone, lambda model: torch.optim.Adagrad(model.parameters()), clip_norm=0.1)
    assert len(optimizer.state) == (strategy.rank == 0)
    return model.state_dict()


def test_a_rank_may_own_nothing_and_drops_state_made_in_advance():
    assert_as_in_one_process("ddp_sharded", adagrad_loop)


def mixed_dtypes():
    net = Net()
    net.temperature.data = net.temperature.data.double()
    return net


@BOTH
def test_parameters_of_several_dtypes_travel_without_buckets(strategy):
    assert_as_in_one_process(strategy, trained_weights, mixed_dtypes, clip_norm=0.3)


def with_spare_layer():
    net = Net()
    net.spare = nn.Linear(2, 2)
    return net


def test_an_unused_parameter_is_named_when_it_is_not_allowed():
    with pytest.raises(ConfigurationError, match=r"no gradient from the loss: spare.weight, spare.bias.*'ddp_sharded'"):
        on_ranks("ddp_sharded_find_unused_parameters_false", train, with_spare_layer)


def test_sparse_gradients_are_refused():
    with pytest.raises(ConfigurationError, match="has sparse=True"):
        on_ranks("ddp_sharded", train, partial(nn.Embedding, 3, 3, sparse=True))


def test_a_bad_argument_is_refused():
    with pytest.raises(ConfigurationError, match="not a boolean"):
        FairScale(find_unused_parameters="no")


def gradients_of(model):
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def reading_loop(strategy):
    model, optimizer = strategy.setup(partial(seeded, Net), sgd)
    seen = []
    for step in range(3):
        strategy.backward(model(*batch(strategy, step)))
        _ = list(model.parameters())[strategy.rank].grad  # ranks need not start with the same one
        seen.append(gradients_of(model))
        seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.4))
        if step == 1:  # onto gradients that were read and changed
            strategy.backward(model(*batch(strategy, 7)))
            model.gate.zero_grad()
        if step == 2:
            model(*batch(strategy, 8)).backward()
        strategy.step(optimizer, clip_norm=0.3)
    return model.state_dict(), seen


@BOTH
def test_gradients_read_after_backward_are_whole_and_changes_count(strategy):
    assert_as_in_one_process(strategy, reading_loop, devices=3)


def moments_after_reading(strategy):
    model, optimizer = strategy.setup(partial(seeded, Net), sgd)
    strategy.backward(model(*batch(strategy, 0)))
    twin = copy.deepcopy(model)
    if strategy.rank == 0:
        assert gradients_of(twin) == {}  # and no other rank is needed for that
    names = set(gradients_of(model))
    strategy.step(optimizer)
    model(*batch(strategy, 1))
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    return names, [name for name, each in model.named_parameters() if optimizer.state.get(each)]


def test_reading_gradients_leaves_each_moment_on_one_rank():
    (names, first), (_, second) = on_ranks("ddp_sharded", moments_after_reading)
    assert first
    assert second
    assert sorted(first + second) == sorted(names)


def combining_loop(strategy):
    model, optimizer = strategy.setup(partial(seeded, Net), sgd)
    trained = [each for each in model.parameters() if each.requires_grad]
    strategy.backward(model(*batch(strategy, 0)))
    kept = [each.grad for each in trained]
    optimizer.zero_grad()
    strategy.backward(model(*batch(strategy, 1)))
    for parameter, earlier in zip(trained, kept, strict=True):
        parameter.grad = parameter.grad - 0.5 * earlier
    strategy.step(optimizer)
    return model.state_dict()


@BOTH
def test_a_gradient_that_is_kept_outlasts_the_next_backward(strategy):
    assert_as_in_one_process(strategy, combining_loop)


def gathers():
    return sum(count for each, count in activity.current().entered.items() if each.name == "reading gradients")


def compiled_loop(strategy, clips):
    """Rank 1 alone compiles again, while gradients wait to be read."""
    model, optimizer = strategy.setup(partial(seeded, partial(nn.Linear, 3, 2)), sgd)
    module = model.module
    forward = torch.compile(lambda inputs: module(inputs).square().mean(), backend="eager")
    clip = torch.compile(lambda: nn.utils.clip_grad_norm_(module.parameters(), 0.1), backend="eager")
    for step in range(3):
        strategy.backward(forward(torch.ones(2, 3)))
        model.zero_grad()
        strategy.backward(forward(torch.ones(2, 3)))
        strategy.backward(forward(torch.ones(2 + step * strategy.rank, 3)))
        if clips:
            clip()
        strategy.step(optimizer)
    return model.state_dict(), gathers()


@pytest.mark.parametrize("clips", [False, True])
def test_compiling_and_zeroing_fetch_nothing_but_compiled_code_that_reads_does(clips):
    (expected, _), *_ = on_ranks("ddp", compiled_loop, clips, devices=1)
    for weights, fetches in on_ranks("ddp_sharded", compiled_loop, clips):
        assert_same(weights, expected)
        assert fetches == 3 * clips


def read_on_rank_zero(strategy):
    model, optimizer = strategy.setup(partial(seeded, Net), sgd)
    strategy.backward(model(*batch(strategy, 0)))
    if strategy.rank == 0:
        print(model.embed.weight.grad)
    strategy.step(optimizer, clip_norm=1.0)


def test_a_read_on_one_rank_alone_is_an_error_that_shows_the_line():
    with pytest.raises(RankwiseError, match=r"reading gradients.*print\(model.embed.weight.grad\)"):
        on_ranks("ddp_sharded", read_on_rank_zero)


class Norms(pl.LightningModule):
    """Notes gradient norms on rank zero alone in the hook, and on all ranks around clipping and the step."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.net = Net()
        self.register_buffer("norms", torch.zeros(4))

    def norm(self):
        return nn.utils.get_total_norm(gradients_of(self).values())

    def on_after_backward(self):
        if self.global_rank == 0:
            scaler = getattr(self.trainer.precision_plugin, "scaler", None)
            self.norms[0] += self.norm() / (scaler.get_scale() if scaler else 1)

    def training_step(self, rows):
        optimizer = self.optimizers()
        self.manual_backward(self.net(*rows))
        if self.trainer.precision == "16-mixed":
            self.trainer.precision_plugin.unscale_gradients(optimizer)
        self.norms[1] += nn.utils.clip_grad_norm_(self.parameters(), 0.3)
        self.clip_gradients(optimizer, 0.2, "norm")
        self.norms[2] += self.norm()
        optimizer.step()
        self.norms[3] += self.norm()
        optimizer.zero_grad()

    def configure_optimizers(self):
        return sgd(self)


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("32-true", 1e-5), (SCALED_BY_64, 5e-3)],
    ids=["32-true", "16-mixed"],
)
def test_gradients_are_whole_after_manual_backward(precision, tolerance):
    rows, expected, found = TensorDataset(*batch(OneProcess, 0)), seeded(Norms), seeded(Norms)
    flags = {"accelerator": "cpu", "max_epochs": 1} | QUIET
    pl.Trainer(**flags).fit(expected, DataLoader(rows, 4))
    trainer = rankwise.Trainer(strategy="ddp_sharded_spawn", devices=2, precision=precision, **flags)
    trainer.fit(found, DataLoader(rows, 2))
    assert_same(found.state_dict(), expected.state_dict(), tolerance)
