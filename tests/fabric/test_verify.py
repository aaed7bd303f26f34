"""``rankwise verify`` and ``rankwise estimate`` on a Fabric script."""

from pathlib import Path

import pytest

from rankwise.cli import main
from tests.verify.test_verify import verify  # noqa: F401

SCRIPT = Path(__file__).with_name("script.py")


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("mean_over", 0),
        ("unweighted", 1),
        *(
            pytest.param(f"mean_over --strategy {name}", 0, marks=pytest.mark.optional)
            for name in ("fsdp", "deepspeed_stage_2")
        ),
    ],
)
def test_it_tells_a_right_script_from_a_wrong_one(verify, words, status):  # noqa: F811
    found, report = verify(SCRIPT, *words.split())

    assert found == status, report


def test_estimate_refuses_a_launch_without_a_function(capfd):
    assert main(["estimate", str(SCRIPT), "--memory", "1GiB"]) != 0
    assert "call fabric.launch(train)" in capfd.readouterr().err
