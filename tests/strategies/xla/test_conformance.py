"""Real torch-xla on its CPU devices, through both loops, against one plain process."""

import pytest

from rankwise.registry import STRATEGIES
from rankwise.strategies import XLA
from rankwise.strategies.xla import compat
from rankwise.testing import check_strategy

pytestmark = pytest.mark.xla


@pytest.mark.parametrize(
    ("strategy", "devices"),
    [
        ("single_xla", 1),
        ("tpu_spawn", 2),
        ("tpu_spawn_debug", 3),
        pytest.param(XLA(threads=True), 2, id="threads-2"),
        pytest.param(XLA(threads=True), 3, id="threads-3"),
    ],
)
def test_gives_the_result_of_one_process(strategy, devices):
    report = check_strategy(strategy, devices=devices, accelerator="xla", timeout=60)

    assert {result.status for result in report.results} == {"passed"}


@pytest.mark.parametrize(
    ("alias", "name"), [("xla", "tpu_spawn"), ("xla_debug", "tpu_spawn_debug"), ("single_tpu", "single_xla")]
)
def test_the_other_names_run_the_same_code(alias, name):
    first, second = STRATEGIES.create(alias), STRATEGIES.create(name)

    assert (type(first), vars(first)) == (type(second), vars(second))


def test_every_borrowed_name_exists():
    assert compat.TORCH_XLA.missing() + compat.TORCH.missing() == []
