"""Reading, loading and editing weights in the ordinary ways gives one process's result, or names the way that does."""

import copy
import io
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn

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

# The two matrices of Net are sharded, and the vectors stay whole.
SMALL_WHOLE = {"stage": 3, "config": {"zero_optimization": {"stage3_param_persistence_threshold": 20}}}


def own(model):
    return getattr(model, "module", model)


def whole_weights(strategy, *modules):
    return nullcontext() if isinstance(strategy, PlainTorch) else strategy.whole_weights(*modules)


class Constrained(Net):
    def forward(self, *args, **kwargs):
        self.extra.weight.data.clamp_(-0.2, 0.2)
        return super().forward(*args, **kwargs)


def editing(strategy):
    torch.manual_seed(0)
    model, optimizer = strategy.setup(Constrained, adam)
    for step in (0, 2, 3, 4):
        train(strategy, model, optimizer, [step])
        with torch.no_grad():
            model.temperature.clamp_(0, 0.25)
        model.norm.weight.data.mul_(0.5)
        model.head.bias.data = model.head.bias.data.clamp(min=0)
        if step == 0:
            model.frozen.bias.data.fill_(0.5)
            if strategy.rank == 0:
                nn.init.constant_(model.extra.bias, 0.25)
            if strategy.world_size > 1:
                torch.distributed.broadcast(model.extra.bias.data, 0)
    return dict(model.state_dict())


def under_each_precision(scenario, engines):
    return [
        {str(engine): connect(engine, precision=precision).launch(scenario) for engine in engines}
        for precision in ("32-true", "bf16-mixed")
    ]


def test_edits_in_every_spelling_last():
    offloaded = SMALL_WHOLE | {"offload_optimizer": True, "offload_parameters": True}
    exact, mixed = on_ranks(under_each_precision, editing, ["1", "2 offload", SMALL_WHOLE, offloaded])

    assert_all_close(exact, editing(PlainTorch()))
    assert_all_close(mixed, editing(PlainTorch()), 0.03)


def loading_into_layers(strategy):
    model, optimizer = strategy.setup(make_net, adam)
    train(strategy, model, optimizer, [0])
    other = make_net(5)
    model.extra.load_state_dict(other.extra.state_dict())
    model.frozen.load_state_dict(other.frozen.state_dict())
    model.norm.load_state_dict({"weight": torch.linspace(0.1, 1.1, 7)}, strict=False)
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        model.extra.load_state_dict({"weight": torch.ones(2, 2)}, strict=False)
    loaded = {key: value.clone() for key, value in model.state_dict().items() if key.startswith(("ex", "fr", "norm.w"))}
    train(strategy, model, optimizer, [2])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.frozen.load_state_dict(model.extra.state_dict())
    train(strategy, model, optimizer, [3])
    return loaded, dict(model.state_dict())


def test_load_state_dict_of_a_layer_reaches_shards_and_master_copies_unrounded():
    exact, mixed = on_ranks(under_each_precision, loading_into_layers, ["2", "3", SMALL_WHOLE])

    expected = loading_into_layers(PlainTorch())
    assert_all_close(exact, expected)
    assert_all_close({name: loaded for name, (loaded, _) in mixed.items()}, expected[0], 0)
    assert_all_close(mixed, expected, 0.03)


def inside_whole_weights(strategy):
    model, optimizer = strategy.setup(make_net, adam)
    with whole_weights(strategy):
        average = copy.deepcopy(own(model)).requires_grad_(False)
    assert [sorted(vars(each)) for each in average.modules()] == [sorted(vars(each)) for each in Net().modules()]
    for step in range(3):
        train(strategy, model, optimizer, [step])
        with whole_weights(strategy), torch.no_grad():
            for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(parameter, 0.1)
            loss = own(model)(*batch(PlainTorch(), 0)) if strategy.rank == 0 else None
            torch.save(own(model), io.BytesIO())
            with whole_weights(strategy, model.extra):
                model.extra.weight.mul_(0.5)
    return dict(model.state_dict()), dict(average.state_dict()), loss, average(*batch(PlainTorch(), 0))


def test_inside_whole_weights_a_model_is_ordinary_and_one_rank_can_call_it():
    exact, mixed = on_ranks(under_each_precision, inside_whole_weights, STAGES)

    assert_all_close(exact, inside_whole_weights(PlainTorch()))
    assert_all_close(mixed, inside_whole_weights(PlainTorch()), 0.03)


def reading_shards(strategy):
    model, optimizer = strategy.setup(make_net, adam)
    for _ in range(2):  # before the first step, and after it
        entries = model.extra.state_dict()
        assert entries["weight"].shape == (7, 7)
        assert entries["bias"].clone().shape == (7,)
        for use, name in [
            (lambda entries=entries: torch.save(entries, io.BytesIO()), r"state_dict\(\) has no values for weight"),
            (lambda: copy.deepcopy(model.extra), "extra.weight cannot be copied"),
            (lambda: torch.norm(model.extra.weight), "extra.weight"),
            (lambda: model.extra.weight.data.clamp_(0, 1), "extra.weight"),
            (lambda: setattr(model.frozen.weight, "data", torch.ones(7, 7)), "frozen.weight"),
        ]:
            with pytest.raises(ConfigurationError, match=rf"{name}.*strategy\.whole_weights\(\)"):
                use()
        train(strategy, model, optimizer, [0])
    return "all refused"


def test_stage_3_never_hands_out_an_empty_tensor():
    assert on_ranks(launch, SMALL_WHOLE, reading_shards) == "all refused"


def launch(engine, scenario):
    return connect(engine).launch(scenario)


def edits_that_would_be_lost(strategy):
    model, optimizer = strategy.setup(make_net, adam)
    if strategy.rank == 0:
        nn.init.ones_(model.head.bias)
    with pytest.raises(ConfigurationError, match=r"head\.bias was changed on some ranks only.*whole_weights"):
        train(strategy, model, optimizer, [0])
    if strategy.precision.autocast is None:
        return "all refused"
    model, optimizer = strategy.setup(make_net, adam)
    with pytest.warns(UserWarning, match="16-bit.*whole_weights") if strategy.rank == 0 else nullcontext():
        model.norm.state_dict()
    for step in range(2):
        train(strategy, model, optimizer, [step])
        model.frozen.bias.data.lerp_(model.norm.weight.data, 0.1)
    with pytest.raises(ConfigurationError, match=r"frozen\.bias .* moving average.*whole_weights"):
        train(strategy, model, optimizer, [2])
    return "all refused"


def test_an_edit_on_one_rank_and_an_average_in_16_bits_are_refused():
    for results in on_ranks(under_each_precision, edits_that_would_be_lost, ["1", SMALL_WHOLE]):
        assert set(results.values()) == {"all refused"}


def marked_parameters(strategy):
    def build():
        net = make_net()
        net.extra.weight.no_decay = True
        net.embed.weight.register_hook(lambda gradient: gradient * (torch.arange(11) >= 8)[:, None])
        net.extra.bias.register_post_accumulate_grad_hook(lambda own: (own.grad.mul_(3), None)[1])
        return net

    model, optimizer = strategy.setup(build, adam)
    model.norm.weight.register_hook(torch.neg)
    train(strategy, model, optimizer, [0, 2])
    assert model.extra.weight.no_decay
    with whole_weights(strategy):
        assert vars(model.extra.weight) == {"no_decay": True}
    return outcome(model, optimizer)


def test_attributes_and_hooks_on_parameters_survive():
    assert_all_close(under_each(marked_parameters, STAGES), marked_parameters(PlainTorch()))
