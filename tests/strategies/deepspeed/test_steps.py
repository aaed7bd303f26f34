"""Whatever a loop does between two steps, every stage ends where plain PyTorch does."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rankwise import ConfigurationError
from tests.strategies.deepspeed.support import (
    STAGES,
    Net,
    PlainTorch,
    adam,
    assert_all_close,
    batch,
    connect,
    make_net,
    on_ranks,
    outcome,
    train,
    under_each,
)


def start(strategy, make_optimizer=adam):
    # Ranks draw different weights, and must all start from rank zero's.
    return strategy.setup(partial(make_net, strategy.rank), make_optimizer)


def unused_parameters_and_no_hidden_clipping(strategy):
    model, optimizer = start(strategy)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    for step in range(4):
        strategy.backward(20 * model(*batch(strategy, step), extra=step % 2))
        strategy.step(optimizer)
        scheduler.step()
    return outcome(model, optimizer)


def clipping_by_value_and_by_norm(strategy):
    model, optimizer = start(strategy)
    train(strategy, model, optimizer, [0], clip_norm=0.3)
    train(strategy, model, optimizer, [1], clip_value=0.02)
    train(strategy, model, optimizer, [2], clip_norm=0.1, clip_value=0.02)
    train(strategy, model, optimizer, [3])
    return outcome(model, optimizer)


def accumulation_in_every_pattern(strategy):
    model, optimizer = start(strategy)
    for syncs in ([False, False, True], [True, True], [False, False], [True, False], [True]):
        for index, sync in enumerate(syncs):
            loss = partial(model, *batch(strategy, index), extra=index == 0)
            if sync:
                strategy.backward(loss())
            else:
                with strategy.accumulate():
                    strategy.backward(loss())
        strategy.step(optimizer, clip_norm=1.0)
    strategy.step(optimizer)  # with no gradients at all
    return outcome(model, optimizer)


def reading_changing_and_dropping_gradients(strategy):
    model, optimizer = start(strategy)
    strategy.backward(model(*batch(strategy, 0)))
    optimizer.zero_grad()
    strategy.backward(model(*batch(strategy, 1), extra=False))
    seen = {name: None if each.grad is None else each.grad.clone() for name, each in model.named_parameters()}
    model.head.bias.grad.mul_(3)
    strategy.backward(model(*batch(strategy, 2)))
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    model.norm.weight.grad = None
    strategy.step(optimizer, clip_value=0.05)
    train(strategy, model, optimizer, [3])
    return outcome(model, optimizer) | {"seen": seen}


def unfreezing_a_layer(strategy):
    model, optimizer = start(strategy, lambda net: torch.optim.SGD(net.head.parameters(), 0.1, momentum=0.9))
    train(strategy, model, optimizer, [0, 1])
    optimizer.add_param_group({"params": list(model.frozen.requires_grad_().parameters()), "lr": 0.3})
    train(strategy, model, optimizer, [2, 3])
    return outcome(model, optimizer)


def loading_state_into_a_fresh_optimizer(strategy):
    model, optimizer = start(PlainTorch())
    train(PlainTorch(), model, optimizer, [0, 1])  # leaves parameters at 2, 1 and 0 steps
    weights, state = model.state_dict(), optimizer.state_dict()
    model, optimizer = strategy.setup(partial(make_net, 7), adam)
    assert optimizer.state_dict()["state"] == {}
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    train(strategy, model, optimizer, [2, 3])
    return outcome(model, optimizer)


@pytest.mark.parametrize(
    ("scenario", "devices"),
    [
        (unused_parameters_and_no_hidden_clipping, 3),
        (clipping_by_value_and_by_norm, 2),
        (accumulation_in_every_pattern, 2),
        (reading_changing_and_dropping_gradients, 2),
        (unfreezing_a_layer, 2),
        (loading_state_into_a_fresh_optimizer, 3),
    ],
)
def test_every_stage_matches_plain_torch(scenario, devices):
    assert_all_close(under_each(scenario, devices=devices), scenario(PlainTorch()))


def other_optimizers(strategy):
    results = {}
    for name in ("Adagrad", "NAdam", "RMSprop", "Rprop"):
        options = {"eps": 0.01} if name != "Rprop" else {}
        kind = partial(getattr(torch.optim, name), lr=0.01, **options)
        model, optimizer = start(strategy, lambda net, kind=kind: kind(net.parameters()))
        train(strategy, model, optimizer, range(3))
        results[name] = outcome(model, optimizer)
    return results


def test_optimizers_with_other_kinds_of_state_are_exact():
    assert_all_close(under_each(other_optimizers, ["2", "3"]), other_optimizers(PlainTorch()))


class Recomputed(Net):
    def __init__(self, recompute):
        super().__init__()
        self.recompute = recompute

    def forward(self, tokens, labels, extra):
        hidden = self.recompute(lambda inputs: self.extra(self.norm(inputs)).tanh(), self.embed(tokens))
        return nn.functional.cross_entropy(self.head(hidden), labels)


def activation_checkpointing(strategy):
    ways = [partial(checkpoint, use_reentrant=False), partial(checkpoint, use_reentrant=True)]
    if isinstance(strategy, PlainTorch):
        ways = [lambda function, inputs: function(inputs)] * 3
    else:
        import deepspeed

        ways.append(deepspeed.checkpointing.checkpoint)
    results = []
    for way in ways:
        torch.manual_seed(0)
        model, optimizer = strategy.setup(partial(Recomputed, way), adam)
        train(strategy, model, optimizer, range(2))
        results.append(outcome(model, optimizer))
    return results


def test_activation_checkpointing_by_torch_or_deepspeed_changes_nothing():
    assert_all_close(under_each(activation_checkpointing, STAGES), activation_checkpointing(PlainTorch()))


def clamping_weights(strategy):
    model, optimizer = start(strategy)
    for step in range(3):
        train(strategy, model, optimizer, [step])
        with torch.no_grad():
            model.embed.weight.clamp_(-0.5, 0.5)
    return outcome(model, optimizer)


def test_changes_to_weights_between_steps_reach_the_master_copy():
    expected = clamping_weights(PlainTorch())
    assert_all_close(under_each(clamping_weights, ["1", "2 offload"]), expected)
    assert_all_close(under_each(clamping_weights, ["2"], precision="bf16-mixed"), expected, 0.02)


def layers_that_differ_by_rank(strategy):
    model, optimizer = start(strategy)
    halves = [column.chunk(2) for column in batch(PlainTorch(), 0)]
    ranks = range(2) if strategy.world_size == 1 else [strategy.rank]
    try:
        strategy.backward(sum(model(halves[0][rank], halves[1][rank], extra=rank) for rank in ranks) / len(ranks))
    except ConfigurationError as error:
        return str(error)
    strategy.step(optimizer)
    return outcome(model, optimizer)


def test_a_layer_that_only_some_ranks_run_is_exact_at_stage_1_and_named_at_stage_2():
    results = under_each(layers_that_differ_by_rank, ["0", "1", "2 offload"])

    assert "where rank 1 reached the gradient of extra." in results.pop("2 offload")
    assert_all_close(results, layers_that_differ_by_rank(PlainTorch()))


def mistakes(strategy):
    stranger = torch.zeros(3, requires_grad=True)
    for make_optimizer, message in [
        (lambda net: torch.optim.LBFGS(net.parameters()), "LBFGS needs them whole"),
        (lambda net: torch.optim.Adafactor(net.parameters()), "Adafactor needs them whole"),
        (lambda net: torch.optim.SGD([stranger, *net.parameters()]), r"shapes \[\(3,\)\] that are not parameters"),
        (lambda net: torch.optim.SGD(net.frozen.parameters()), "nothing to train"),
        (lambda net: [adam(net), adam(net)], "drives one optimizer"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            start(strategy, make_optimizer)
    with pytest.raises(ConfigurationError, match=r"is torch\.float64"):
        strategy.setup(lambda: nn.Linear(2, 2).double(), adam)
    with pytest.raises(ConfigurationError, match="weight has no values yet"):
        strategy.setup(lambda: nn.LazyLinear(2), adam)
    model, optimizer = start(strategy)
    with pytest.raises(ConfigurationError, match=r"optimizer\.step\(\) was called directly"):
        optimizer.step()
    with pytest.raises(ConfigurationError, match=r"loss\.backward\(\) was called directly"):
        model(*batch(strategy, 0)).backward()
    return "all refused"


def test_what_would_train_wrongly_is_refused():
    assert set(under_each(mistakes, STAGES).values()) == {"all refused"}


def unusual_settings(strategy):
    model, optimizer = start(strategy)
    train(strategy, model, optimizer, range(3), clip_norm=0.3)
    return outcome(model, optimizer)


def under_other_layouts():
    layouts = {
        "round robin": {"stage": 2, "round_robin_gradients": True},
        "aligned": {"stage": 2, "parameter_alignment": True},
        "not contiguous": {"stage": 2, "contiguous_gradients": False, "reduce_scatter": False},
        "overlapped": {"stage": 1, "overlap_comm": True},
        "offloaded": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "round_robin_gradients": True},
        "leaf layers": {"stage": 3, "leaf_module": {"names": ["norm"]}, "stage3_param_persistence_threshold": 0},
    }
    return {
        name: connect({"config": {"zero_optimization": zero, "steps_per_print": 2}}).launch(unusual_settings)
        for name, zero in layouts.items()
    }


def test_settings_that_move_the_partitions_change_no_result():
    assert_all_close(on_ranks(under_other_layouts, devices=3), unusual_settings(PlainTorch()))
