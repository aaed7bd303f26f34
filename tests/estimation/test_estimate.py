"""``rankwise.estimate`` against a real step under torch's memory tracker, and against arithmetic."""

import pytest
import torch
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker

import rankwise
from rankwise.strategies import FSDP
from tests.estimation import problem

ON_CPU = {"accelerator": "cpu", "verbose": False}


def adam(model):
    return torch.optim.AdamW(model.parameters())


def transformer():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 2)


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3))


def square(model, batch):
    return model(batch).square().mean()


@pytest.mark.parametrize(
    ("make_model", "shape", "precision"),
    [
        (transformer, (8, 64, 64), "32-true"),
        (convolutions, (8, 3, 32, 32), "32-true"),
        (problem.make_model, (1, 2, 3), "32-true"),
        (problem.make_model, (2, 48, 3), "bf16-mixed"),
    ],
)
def test_the_peak_is_that_of_a_real_step(make_model, shape, precision):
    model, batch = make_model(), torch.randn(shape)
    optimizer, tracker = adam(model), MemTracker()
    tracker.track_external(model, optimizer, batch)
    with tracker:
        for _ in range(2):
            tracker.reset_mod_stats()
            with torch.autocast("cpu", enabled=precision == "bf16-mixed", cache_enabled=False):
                loss = square(model, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    measured = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]

    estimate = rankwise.estimate(make_model, adam, batch, square, precision=precision, **ON_CPU)

    assert estimate["single_device"].peak == pytest.approx(measured, rel=0.05)


def test_a_model_of_terabytes_is_divided_as_each_strategy_divides_it(capsys):
    def make_model():
        model = nn.Sequential(*(nn.Linear(2**17, 2**17, bias=False) for _ in range(16)))
        model[0].weight.requires_grad_(False)
        model[1].weight = model[2].weight
        return model

    estimate = rankwise.estimate(make_model, adam, torch.zeros(1, 2**17), devices=8, num_nodes=2, memory="1TiB")

    layer = 4 * 2**34
    assert (estimate.parameters, estimate.trained_parameters) == (15 * 2**34, 14 * 2**34)
    assert estimate.accelerator == "cuda"  # this machine has no 8 TiB
    for name, shards in (("ddp", 1), ("fsdp", 16), ("hsdp", 8)):
        usage = estimate[name]
        assert (usage.weights, usage.gradients) == (15 * layer // shards, 14 * layer // shards)
        assert usage.optimizer == pytest.approx(28 * layer / shards)
    assert estimate["deepspeed_stage_3"].optimizer == pytest.approx(28 * layer / 16)
    assert estimate["deepspeed_stage_2"].optimizer == pytest.approx(42 * layer / 16)  # with a copy of the weights
    assert (estimate["ddp"].fits, estimate["fsdp"].fits, estimate["fsdp_cpu_offload"].weights) == (False, True, 0)
    assert str(estimate) in capsys.readouterr().out


def test_the_callers_model_generator_and_torch_are_left_as_they_were():
    model, batch = convolutions(), torch.randn(2, 3, 8, 8)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    state, dropout = torch.get_rng_state(), nn.functional.dropout

    rankwise.estimate(lambda: model, adam, batch, precision="bf16-true", **ON_CPU)

    torch.testing.assert_close(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), state) and nn.functional.dropout is dropout
    assert type(nn.Linear(1, 1).weight) is nn.Parameter


class Deciding(nn.Linear):
    def __init__(self, decide):
        super().__init__(4, 4)
        self.decide = decide

    def forward(self, x):
        return self.decide(x, super().forward(x)).mean()


@pytest.mark.parametrize(
    "decide",
    [
        lambda x, y: y[y > 0],
        lambda x, y: y if y.sum() > 0 else y.repeat(100, 1),
        lambda x, y: y[: int(y.argmax().item())],
        lambda x, y: y[torch.zeros(3).index_fill_(0, y.argmax(0), 1).nonzero()],
    ],
    ids=["mask", "branch", "size", "written"],
)
def test_what_depends_on_the_weights_is_said_and_not_guessed(decide):
    estimate = rankwise.estimate(lambda: Deciding(decide), adam, torch.ones(3, 4), **ON_CPU)

    usage = estimate["single_device"]
    assert f"{__file__}:{decide.__code__.co_firstlineno}" in estimate.untraced
    assert (usage.weights, usage.activations, usage.peak, usage.fits) == (80, None, None, None)
    assert usage.optimizer >= 160


def test_what_depends_on_the_batch_is_traced():
    def decide(x, y):
        assert torch.isfinite(y).all() and not y.isnan().any()
        return y[x[:, 0] > 0].repeat(1000, 1).exp() if x.sum() > 0 else y

    def activations(*signs):
        batch = torch.tensor(signs)[:, None].repeat(1, 4)
        return rankwise.estimate(lambda: Deciding(decide), adam, batch, **ON_CPU)["single_device"].activations

    assert activations(-1.0, -1.0) < 1000 < activations(2.0, -1.0) == pytest.approx(activations(1.0, 1.0) / 2, rel=0.02)


@pytest.mark.optional
def test_a_mixture_of_experts_is_traced():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=2, vocab_size=64)
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(64, (2, 16)))

    estimate = rankwise.estimate(lambda: transformers.MixtralForCausalLM(config), adam, batch, **ON_CPU)

    assert estimate.untraced is None and estimate["single_device"].activations


def test_a_strategy_is_estimated_with_its_own_settings():
    def usage(strategy):
        batch = next(iter(problem.make_loader()))
        arguments = (problem.make_model, adam, batch, problem.loss_of)
        (only,) = rankwise.estimate(*arguments, strategy=strategy, devices=4, **ON_CPU).strategies.values()
        return only

    default = usage("fsdp")
    assert usage(FSDP(activation_checkpointing_policy=True)).activations < default.activations / 2
    whole = 4 * default.weights
    assert default.temporary < usage(FSDP(auto_wrap_policy=set())).temporary == pytest.approx(2 * whole, rel=0.01)
    assert usage(FSDP(shard_size=2)).weights == 2 * default.weights


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"memory": "lots"}, "as in '80GiB'"),
        ({"memory": 80}, "as in '80GiB'"),
        ({"devices": 0}, "no device"),
        ({"accelerator": "tpu"}, "cannot be estimated"),
        ({"strategy": "horovod"}, "cannot be estimated"),
        ({"make_model": nn.Linear(1, 1)}, "finished model"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    usual = {"make_model": lambda: nn.Linear(1, 1), "make_optimizer": adam, "batch": torch.ones(1, 1)}
    with pytest.raises(rankwise.ConfigurationError, match=message):
        rankwise.estimate(**usual | arguments)
