"""scripts/gpu-report, rehearsed on the stand-in."""

import re
import sys
import time
from pathlib import Path

import pytest

from benchmarks import gpu_report
from tests.processes import ROOT, run

pytestmark = [pytest.mark.gpu, pytest.mark.stand_in]


def report(*arguments, cards):
    script = ROOT / "scripts" / "gpu-report"
    done = run(sys.executable, script, *arguments, env={"CUDA_VISIBLE_DEVICES": cards}, check=False, timeout=280)
    return done, Path("gpu-report.md").read_text()


def test_it_tests_and_measures_one_card():
    done, text = report("-k", "one_card_over_gloo and fsdp", cards="0")

    assert done.returncode == 0, text
    assert "test_two_ranks_on_one_card_over_gloo[fsdp] PASSED" in text
    assert "These times mean nothing" in text
    for contender in ("Lightning", "rankwise Trainer"):
        time_a_step, peak = re.search(rf"\| {contender} \| ([\d.]+) .* \| ([\d.]+) ", text).groups()
        assert float(time_a_step) > 0
        assert float(peak) > 0


def test_it_says_so_where_there_is_no_gpu():
    done, text = report(cards="")

    assert done.returncode == 1
    assert "torch sees no GPU" in done.stdout
    assert "torch sees no GPU" in text


def test_a_part_that_hangs_is_stopped_and_the_file_is_written():
    assert gpu_report.main(["--seconds", "0"]) == 1
    assert "ran out of time" in Path("gpu-report.md").read_text()


def test_a_part_that_fails_keeps_its_output():
    output, problem = gpu_report.run_python(["-c", "print('so far'); exit(3)"], time.monotonic() + 60)

    assert (output, problem) == ("so far\n", "It failed, with exit status 3.")


def test_it_names_what_is_not_installed(monkeypatch):
    monkeypatch.setattr(gpu_report, "find_spec", lambda module: module == "fairscale")

    assert "DeepSpeed is not installed" in gpu_report.skipped_engines().text
    assert "FairScale" not in gpu_report.skipped_engines().text
    assert "has no pytest" in gpu_report.tests("", deadline=0).problem
