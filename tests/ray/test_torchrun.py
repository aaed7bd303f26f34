"""Losing a node under ``torchrun --nnodes=MIN:MAX``. It needs no Ray, but the same network namespace."""

import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import torch

from tests.health.jobs import free_port
from tests.processes import ROOT, environment
from tests.ray import problem
from tests.ray.problem import noted, wait_for

pytestmark = pytest.mark.ray


def kill_with_workers(agent):
    with suppress(psutil.NoSuchProcess):
        if agent.poll() is None:
            for process in [psutil.Process(agent.pid), *psutil.Process(agent.pid).children(recursive=True)]:
                process.send_signal(signal.SIGKILL)
    agent.wait()


def test_the_job_goes_on_without_a_killed_agent_and_matches_one_process(once_paused, tmp_path):
    meeting = f"--rdzv-endpoint=127.0.0.1:{free_port()}"
    # The first round must wait for both agents, which import torch at their own pace.
    patience = "last_call_timeout=5,keep_alive_interval=1,keep_alive_max_attempt=3"
    with ExitStack() as stack, Path("log").open("w") as log:
        agents = []
        for is_host in (1, 0):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--max-restarts=2", meeting]
            torchrun += ["--rdzv-backend=c10d", f"--rdzv-conf=is_host={is_host},{patience}", "--local-addr=127.0.0.1"]
            script = [ROOT / "tests/ray/script.py", "--folder", tmp_path, "--pause_at=8", "--num_nodes=2"]
            agents.append(subprocess.Popen([*torchrun, *script], env=environment(), stdout=log, stderr=log))
            stack.callback(kill_with_workers, agents[-1])
        once_paused(2, lambda pids: kill_with_workers(agents[1]))
        wait_for(lambda: agents[0].poll() is not None, 240)

    assert agents[0].returncode == 0, Path("log").read_text()
    assert noted("steps") == [(step, 2) for step in range(9)] + [(step, 1) for step in range(6, 15)]
    assert problem.distance(torch.load("result.pt")[1]) < 1e-5
