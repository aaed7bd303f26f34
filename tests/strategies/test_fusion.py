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
