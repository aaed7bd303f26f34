"""Each fault, on the first rank and on another, under each kind of engine and launcher."""

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import rankwise
from tests.health import faulty
from tests.launchers.survivors import assert_all_end, noted_pids
from tests.processes import run

CASES = [(fault, culprit) for fault in ("raise", "kill", "stop", "sleep", "lone") for culprit in (0, 1)]
PROMISED_SECONDS = 15


def check(fault, culprit, output, folder, ended):
    other = 1 - culprit
    last_words = output[output.rindex("The job ended because") :]
    assert "Traceback" not in last_words
    if fault == "raise":
        assert last_words.strip() == f"The job ended because rank {culprit} raised ValueError: bad batch"
        assert re.search(r'faulty\.py", line \d+, in commit', output)
    elif fault == "kill":
        assert re.fullmatch(rf"The job ended because rank {culprit} [^\n]*SIGKILL[^\n]*memory[^\n]*\s*", last_words)
    elif fault == "lone":
        assert "entered different collectives" in last_words
        assert re.search(rf"rank {culprit}: all_gather.* at \S+faulty\.py:\d+ in commit: strategy\.all_gather", output)
        assert re.search(rf"rank {other}: \w.* at \S+faulty\.py:\d+ in train_step: strategy\.backward", output)
    else:
        assert f"timed out: rank {other} waited 2 s for rank {culprit}" in last_words
        assert output.index("Still waiting") < output.index("timed out")
        assert re.search(rf"rank {other}: waits .*faulty\.py:\d+ in train_step", output)
        assert f"Stack of rank {other}" in output
        if fault == "sleep":
            assert re.search(rf"Stack of rank {culprit}.*in commit.*in nap", output, re.DOTALL)
        else:
            assert f"rank {culprit}: missing, and does not answer" in output
    assert ended - (folder / "fault").stat().st_mtime < PROMISED_SECONDS
    assert_all_end(noted_pids(folder))


@pytest.mark.parametrize(("fault", "culprit"), CASES)
@pytest.mark.parametrize("name", ["ddp_spawn", "deepspeed_stage_3", pytest.param("horovod", marks=pytest.mark.horovod)])
def test_a_spawned_job_ends_with_its_first_cause(name, fault, culprit, capfd):
    strategy = rankwise.connect(strategy=name, devices=2, launcher="spawn", timeout=60, report_after=1)
    with pytest.raises(rankwise.RankFailedError) as raised:
        strategy.launch(faulty.train, fault, culprit)
    check(fault, culprit, capfd.readouterr().err + str(raised.value), Path(), time.time())
    assert fault == "lone" or raised.value.rank == culprit


@pytest.fixture(scope="module", autouse=True)
def scripts(request, tmp_path_factory):
    """The selected scripts run beside the spawned cases, which spend most of their time waiting."""
    selected = [
        item.callspec.params
        for item in request.session.items
        if getattr(item, "function", None) is test_a_script_under_ddp_ends_with_its_first_cause
    ]
    cases = [(params["fault"], params["culprit"]) for params in selected]

    def run_case(folder, fault, culprit):
        return run(sys.executable, faulty.__file__, fault, culprit, cwd=folder, check=False), folder, time.time()

    with ThreadPoolExecutor(2) as pool:
        yield {case: pool.submit(run_case, tmp_path_factory.mktemp("fault"), *case) for case in cases}


@pytest.mark.parametrize(("fault", "culprit"), CASES)
def test_a_script_under_ddp_ends_with_its_first_cause(fault, culprit, scripts):
    finished, folder, ended = scripts[fault, culprit].result()
    assert finished.returncode != 0
    check(fault, culprit, finished.stdout, folder, ended)
