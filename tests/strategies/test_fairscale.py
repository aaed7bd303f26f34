import warnings
from functools import partial

import pytest
import torch
from torch import nn

from rankwise.errors import ConfigurationError
from rankwise.strategies import FairScale
from tests.strategies.sharded_training import (
    Net,
    assert_as_in_one_process,
    batch,
    on_ranks,
    seeded,
    sgd,
    train,
    trained_weights,
)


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


@pytest.mark.parametrize("strategy", ["ddp_sharded", "ddp_sharded_find_unused_parameters_false"])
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


@pytest.mark.parametrize("strategy", ["ddp_sharded", "ddp_sharded_find_unused_parameters_false"])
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
