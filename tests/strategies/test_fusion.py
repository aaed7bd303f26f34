import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

import rankwise
from rankwise.strategies.fusion import fuse, unfuse


class MyAdamW(AdamW):
    pass


def with_gradient(tensor):
    parameter = nn.Parameter(tensor)
    parameter.grad = torch.ones_like(parameter)
    return parameter


@pytest.mark.parametrize(
    ("make", "tensor", "options", "fused"),
    [
        (Adam, torch.ones(4, 4), {}, True),
        (AdamW, torch.ones(4, 4), {"amsgrad": True}, True),
        (AdamW, torch.ones(4, 4), {"fused": False}, False),
        (AdamW, torch.ones(4, 4), {"foreach": False}, False),
        (AdamW, torch.ones(4, 4), {"foreach": True}, False),
        (AdamW, torch.ones(4, 4)[:, :2], {}, False),
        (AdamW, torch.ones(4, 4).bfloat16(), {}, False),
        (MyAdamW, torch.ones(4, 4), {}, False),
        (SGD, torch.ones(4, 4), {}, False),
    ],
)
def test_only_default_adam_on_dense_float32_is_fused(make, tensor, options, fused):
    optimizer = make([with_gradient(tensor)], **options)

    assert bool(fuse(optimizer)) is fused


def kernel_and_settings(strategy):
    model, optimizer = strategy.setup(lambda: nn.Linear(3, 3), lambda model: AdamW(model.parameters()))
    strategy.backward(model(torch.ones(3)).sum())
    with torch.profiler.profile() as profile:
        strategy.step(optimizer)
    strategy.save("fused.ckpt", model=model, optimizer=optimizer)
    return any("_fused_adam" in event.name for event in profile.events()), optimizer.param_groups[0]["fused"]


@pytest.mark.parametrize(
    ("devices", "options", "fused"), [(2, {}, True), (2, {"fused_optimizer": False}, False), (1, {}, False)]
)
def test_the_plan_tells_which_kernel_runs_and_the_users_settings_stay(devices, options, fused):
    strategy = rankwise.connect(strategy="ddp_spawn", accelerator="cpu", devices=devices, **options)

    assert strategy.launch(kernel_and_settings) == (fused, None)
    assert ("fused kernel" in strategy.plan.describe()) is fused
    assert torch.load("fused.ckpt")["optimizer_states"][0]["param_groups"][0]["fused"] is None


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))  # one rank has no part of the last


def sensitive_adam(model):
    return AdamW(model.parameters(), lr=0.1, eps=1.0)


ROWS = torch.arange(12.0).view(4, 3) / 10


def train_shards(strategy):
    model, optimizer = strategy.setup(two_layers, sensitive_adam)
    with torch.profiler.profile() as profile:
        for _ in range(3):
            strategy.backward(model(ROWS[strategy.rank :: 2]).square().mean())
            strategy.step(optimizer)
    names = {event.name for event in profile.events()}
    through_gloo = any(name.startswith("c10d::") and ("gather" in name or "scatter" in name) for name in names)
    return model.state_dict(), any("_fused_adam" in name for name in names), through_gloo


@pytest.mark.parametrize(
    ("name", "fast"),
    [("fsdp", True), ("fsdp", False), ("deepspeed_stage_2", True), ("deepspeed_stage_3", True)],
)
def test_shards_are_fused_and_travel_through_shared_memory_with_the_result_of_one_process(name, fast):
    options = {"fused_optimizer": fast, "shared_memory": fast, "launcher": "spawn", "timeout": 60}
    model = two_layers()
    optimizer = sensitive_adam(model)
    for _ in range(3):
        model(ROWS).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    strategy = rankwise.connect(strategy=name, accelerator="cpu", devices=2, **options)
    weights, fused, through_gloo = strategy.launch(train_shards)

    torch.testing.assert_close(weights, model.state_dict())
    assert (fused, through_gloo) == (fast, not fast)


def test_moments_of_another_shape_are_left_to_the_kernel_that_checks_them():
    old, new = (AdamW([with_gradient(torch.ones(size))]) for size in (4, 5))
    old.step()
    new.load_state_dict(old.state_dict())

    assert not fuse(new)


def test_autograd_notices_a_fused_update():
    weight = with_gradient(torch.ones(4))
    optimizer, loss = AdamW([weight]), weight.square().sum()
    groups = fuse(optimizer)
    optimizer.step()
    unfuse(groups)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
