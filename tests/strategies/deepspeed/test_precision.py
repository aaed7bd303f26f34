"""16-bit compute over float32 master weights."""

import pytest
import torch
from torch import nn

import rankwise
from rankwise.strategies import DeepSpeed
from rankwise.strategies.deepspeed import checks
from tests.strategies.deepspeed.support import (
    ENGINES,
    STAGES,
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


def barely_trained(strategy):
    """Steps far too small for bfloat16 to hold."""
    model, optimizer = strategy.setup(make_net, lambda net: torch.optim.SGD(net.parameters(), 1e-5))
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    train(strategy, model, optimizer, range(3))
    return model, before, {parameter.dtype for parameter in model.parameters()}


def mixed_round_trips():
    results = {}
    for stage in ("1", "2", "2 offload", "3", "3 offload"):
        model, before, computed_in = connect(stage, precision="bf16-mixed").launch(barely_trained)
        results[stage] = before, computed_in, dict(model.state_dict())
    results["evaluation"] = dict(connect("3", precision="bf16-mixed").launch(evaluated).state_dict())
    return results


def evaluated(strategy):
    model, _ = strategy.setup(make_net)
    with torch.no_grad():
        model(*batch(strategy, 0))
    return model


def test_mixed_never_rounds_the_users_weights_on_the_way_in_or_out():
    reference, initial, _ = barely_trained(PlainTorch())

    results = on_ranks(mixed_round_trips, devices=3)

    torch.testing.assert_close(results.pop("evaluation"), initial, atol=0, rtol=0)
    for before, computed_in, after in results.values():
        assert computed_in == {torch.bfloat16}
        torch.testing.assert_close(before, initial, atol=0, rtol=0)
        torch.testing.assert_close(after, dict(reference.state_dict()), atol=5e-7, rtol=0)
        assert (after["head.bias"] - initial["head.bias"]).abs().max() > 2e-6


def norms_on_raw_inputs(strategy):
    torch.manual_seed(0)
    model, optimizer = strategy.setup(lambda: nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.BatchNorm1d(4)), adam)
    strategy.backward(model(torch.arange(24.0).view(6, 4).sin())[0].float().sum())
    strategy.step(optimizer)
    return {name: value for name, value in model.state_dict().items() if "running" in name}


def test_norm_layers_take_float32_inputs_and_keep_float32_statistics():
    results = under_each(norms_on_raw_inputs, ["2", "3"], precision="bf16-mixed")

    assert_all_close(results, norms_on_raw_inputs(PlainTorch()), 2e-3)


def drawn_in_float32():
    torch.set_default_dtype(torch.float32)  # a "true" precision would draw other values
    return make_net()


def with_dtypes(strategy):
    model, optimizer = strategy.setup(drawn_in_float32, adam)
    seen = []
    model.extra.register_forward_hook(lambda layer, inputs, output: seen.append(output.dtype))
    train(strategy, model, optimizer, range(3))
    return model, (model.extra.weight.dtype, *set(seen))


def other_ways_to_bfloat16():
    autocast = {"stage": 2, "config": {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}}
    ways = [("2", "bf16-true"), ("3", "bf16-true"), ("0", "bf16-true"), ("0", "bf16-mixed"), (autocast, "bf16-mixed")]
    runs = [connect(options, precision=precision).launch(with_dtypes) for options, precision in ways]
    return [(dtypes, model.head.bias.detach()) for model, dtypes in runs]


def test_true_bfloat16_and_autocast_over_float32_weights():
    expected = with_dtypes(PlainTorch())[0].head.bias.detach()

    results = on_ranks(other_ways_to_bfloat16)

    narrow, wide = torch.bfloat16, torch.float32
    assert [(*dtypes, bias.dtype) for dtypes, bias in results] == [(narrow,) * 3] * 3 + [(wide, narrow, wide)] * 2
    for _, bias in results:
        torch.testing.assert_close(bias.float(), expected, atol=8e-3, rtol=0)


def overflowing_once(strategy):
    model, optimizer = strategy.setup(make_net, adam)
    scales = []
    for step, factor in [(0, 1), (9, 1e9), (1, 1), (2, 1)]:
        strategy.backward(factor * model(*batch(strategy, step), extra=step != 1))
        strategy.step(optimizer, clip_norm=0.3)
        scales.append(strategy.scaler.state_dict()["scale"])
    return outcome(model, optimizer)["weights"], scales


def float16_runs(saved):
    import deepspeed

    # torch emulates float16 on a CPU that lacks the instructions.
    checks.cpu_has_fp16 = deepspeed.get_accelerator().is_fp16_supported = lambda: True
    results = {}
    for stage in ("0", *STAGES):
        strategy = connect(ENGINES[stage] | {"initial_scale_power": 8, "hysteresis": 1}, precision="16-mixed")
        assert strategy.scaler.state_dict()["scale"] == 256
        strategy.scaler.load_state_dict(saved)
        results[stage] = *strategy.launch(overflowing_once), strategy.scaler.state_dict()
    return results


def test_float16_skips_an_overflow_and_its_loss_scale_is_a_grad_scalers():
    model, optimizer = PlainTorch().setup(make_net, adam)
    train(PlainTorch(), model, optimizer, range(3), clip_norm=0.3)
    saved = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=1000).state_dict()

    for weights, scales, state in on_ranks(float16_runs, saved).values():
        assert scales == [64, 32, 32, 32]
        assert state == saved | {"scale": 32, "_growth_tracker": 2}
        torch.testing.assert_close(weights, dict(model.state_dict()), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("precision", "cause"), [("16-mixed", "this CPU lacks"), ("64-true", "are float32")])
def test_a_precision_that_cannot_be_done_is_refused(monkeypatch, precision, cause):
    monkeypatch.setattr(checks, "cpu_has_fp16", lambda: False)

    with pytest.raises(rankwise.ConfigurationError, match=f"precision='{precision}'.*{cause}"):
        rankwise.connect(strategy=DeepSpeed(), accelerator="cpu", devices=2, precision=precision)


def broken_and_unbroken(strategy):
    model, optimizer = strategy.setup(make_net, adam)
    train(strategy, model, optimizer, range(2))
    strategy.save("middle.ckpt", model=model, optimizer=optimizer)
    train(strategy, model, optimizer, range(2, 4))
    unbroken = outcome(model, optimizer)
    model, optimizer = strategy.setup(lambda: make_net(seed=5), adam)
    strategy.load("middle.ckpt", model=model, optimizer=optimizer)
    train(strategy, model, optimizer, range(2, 4))
    return outcome(model, optimizer), unbroken


def test_a_mixed_run_resumes_bit_for_bit():
    for resumed, unbroken in under_each(broken_and_unbroken, STAGES, precision="bf16-mixed").values():
        assert {weight.dtype for weight in resumed["weights"].values()} == {torch.float32}
        torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
