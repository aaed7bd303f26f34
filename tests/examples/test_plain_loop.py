import re
import sys

import pytest

from tests.processes import ROOT, run


def accuracies(*arguments):
    output = run(sys.executable, ROOT / "examples/plain_loop.py", *arguments).stdout
    return {int(epoch): float(value) for epoch, value in re.findall(r"epoch (\d+): held-out accuracy (\S+)", output)}


def test_resumed_under_another_strategy_it_matches_one_unbroken_process():
    alone = accuracies("--devices", "1", "--epochs", "4", "--checkpoint", "alone.ckpt")
    first = accuracies("--strategy", "ddp", "--devices", "2", "--epochs", "2")
    rest = accuracies("--strategy", "fsdp", "--devices", "3", "--epochs", "4")

    assert alone[4] > 0.9
    assert list(rest) == [3, 4]
    assert first | rest == pytest.approx(alone, abs=0.004)  # one of the 301 rows may sit on the boundary
