"""The conformance checks, through Fabric, under each engine."""

import pytest

import rankwise
from rankwise.testing import ConformanceError, check_strategy
from tests.flags import TWO_RANKS
from tests.testing.test_kit import NoClipping

FURTHER = "dp ddp2 ddp_sharded deepspeed_stage_1 deepspeed_stage_2 deepspeed_stage_3_offload fsdp_cpu_offload"


def check(_, name, devices=2):
    return check_strategy(name, devices=devices, accelerator="cpu", only="fabric", timeout=60)


@pytest.mark.parametrize(
    "name",
    [
        *("ddp", "fsdp", "deepspeed_stage_3"),
        *(pytest.param(name, marks=pytest.mark.optional) for name in FURTHER.split()),
    ],
)
def test_two_ranks_give_the_result_of_one_process(name):
    report = rankwise.connect(**TWO_RANKS).launch(check, name)

    statuses = {result.check: result.status for result in report.results if result.loop == "fabric"}
    assert statuses.pop("unused parameters") == ("refused" if name == "ddp" else "passed")
    assert list(statuses.values()) == ["passed"] * 7


def test_one_device_gives_the_result_of_one_process():
    report = check_strategy("single_device", devices=1, accelerator="cpu", only="fabric", launcher=None)

    assert [result.status for result in report.results] == ["passed"] * 8


def test_a_strategy_that_does_not_clip_fails():
    with pytest.raises(ConformanceError, match=r"clipping by norm \(fabric\): largest difference"):
        check_strategy(NoClipping(), devices=1, accelerator="cpu", only=["fabric", "clipping by norm"], launcher=None)
