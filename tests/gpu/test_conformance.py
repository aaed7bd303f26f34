"""The conformance kit on GPUs. It trains in both loops, and raises where a result is not that of one CPU process."""

import pytest
import torch
from torch import nn

import rankwise
from rankwise.testing import check_strategy
from tests.gpu.jobs import cards, engines, in_precision, on_every_rank

pytestmark = pytest.mark.gpu

MAIN = ("ddp", "ddp_sharded", "deepspeed_stage_2", "deepspeed_stage_3", "fsdp")
VARIANTS = ("deepspeed_stage_1", "deepspeed_stage_2_offload", "deepspeed_stage_3_offload", "fsdp_cpu_offload", "dp")
ESSENTIALS = ["clipping by norm", "checkpoint round trip"]
TOLERANCES = {"64-true": 1e-5, "16-mixed": 5e-3, "16-true": 2e-2, "bf16-mixed": 3e-2, "bf16-true": 1e-1}


def kit(flags, options):
    # One rank would otherwise be spawned anew for each check.
    return check_strategy(**flags, **options, launcher="subprocess")


def assert_conforms(name, only=None, precision="32-true", **flags):
    options = {**in_precision(name, precision), "only": only, "tolerance": TOLERANCES.get(precision, 1e-5)}
    report = on_every_rank(kit, options, **flags)

    assert " x cuda" in report.title
    refused = {result.check for result in report.results if result.status == "refused"}
    assert refused <= ({"unused parameters"} if name == "ddp" else set())


@pytest.mark.parametrize("name", engines(*MAIN, *VARIANTS, short=["fsdp"]))
def test_one_rank_over_nccl(name):
    assert_conforms(name, None if name in MAIN else ESSENTIALS, devices=1)


@pytest.mark.parametrize("name", engines(*MAIN))
def test_two_ranks_on_one_card_over_gloo(name):
    assert_conforms(name, ESSENTIALS, devices=[0, 0], process_group_backend="gloo", gpu_memory_limit=0.4)


@pytest.mark.cards(2)
@pytest.mark.parametrize("name", engines(*MAIN, *VARIANTS, short=["ddp", "ddp_sharded"]))
def test_two_ranks_over_nccl(name):
    assert_conforms(name, None if name in MAIN else ESSENTIALS, devices=[1, 0])  # a rank is not its GPU's index


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("name", engines(*MAIN))
def test_mixed_precision_stays_near_float32(name, precision):
    assert_conforms(name, ["clipping by norm"], precision)


@pytest.mark.parametrize("precision", ["64-true", "16-true", "bf16-true"])
def test_weights_of_another_dtype_stay_near_float32(precision):
    assert_conforms("ddp", ["clipping by norm"], precision)


def overflow_then_recover(strategy):
    model, optimizer = strategy.setup(lambda: nn.Linear(4, 4), lambda model: torch.optim.SGD(model.parameters(), 0.1))
    history = []
    for factor in (1e9, 1e9, 1.0):
        before = model.state_dict()["weight"].clone()
        strategy.backward(model(torch.ones(2, 4, device=strategy.device)).float().square().mean() * factor)
        strategy.step(optimizer)
        history.append((not torch.equal(before, model.state_dict()["weight"]), strategy.scaler.state_dict()["scale"]))
    return history


@pytest.mark.parametrize("name", engines(*MAIN, short=["fsdp"]))
def test_float16_skips_overflowing_steps_and_recovers(name):
    flags = {"accelerator": "cuda", "devices": cards(), "launcher": "spawn", **in_precision(name, "16-mixed")}

    moved, scales = zip(*rankwise.connect(**flags).launch(overflow_then_recover), strict=True)

    assert moved == (False, False, True)
    assert scales[-1] < 256
