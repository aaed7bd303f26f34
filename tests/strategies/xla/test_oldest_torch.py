"""The XLA environment is the only one with the oldest supported torch, so the basic strategies run here too."""

import pytest

from rankwise.testing import check_strategy
from tests.strategies.test_conformance import CHECKS

pytestmark = pytest.mark.xla


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_gives_the_result_of_one_process(name):
    report = check_strategy(name, devices=2, accelerator="cpu", timeout=60, only=CHECKS)

    not_passed = {(result.check, result.status) for result in report.results if result.status != "passed"}
    assert not_passed == ({("unused parameters", "refused")} if name == "ddp" else set())
