"""Real torchrun and mpirun, and two nodes that share nothing but a cable."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from tests.clusters.job import (
    BATCH,
    EVERY_ROW,
    TWO_RANKS,
    assert_bit_equal,
    elsewhere,
    fit,
    noted,
    trained_rows,
    weights,
)
from tests.clusters.test_slurm_jobs import assert_one_training_on_two_ranks
from tests.processes import run

pytestmark = pytest.mark.slurm

OPEN_MPI = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]


@pytest.mark.parametrize("mpirun", [OPEN_MPI, ["mpiexec.hydra", "-launcher", "fork"]], ids=["Open MPI", "MPICH"])
def test_mpirun_needs_no_flags(cluster, mpirun):
    assert "mpi, external launcher" in cluster.run(*mpirun, "-np", 2, *cluster.training()).stdout
    assert_one_training_on_two_ranks()


def test_torchrun_resumes_after_a_killed_worker_and_the_next_torchrun_does_not(cluster):
    training = cluster.training(event={"what": "SIGKILL", "call": 5, "rank": 1}, save_every=3)[1:]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=1", "--master-port=29517"]
    output = cluster.run(*torchrun, "--nproc-per-node=2", *training).stdout
    assert "resumes from its own checkpoint" in output
    assert len(noted("rows")[1]) == len(EVERY_ROW) // 2 + BATCH  # the fourth step was lost, and no other
    elsewhere(fit, **TWO_RANKS)
    assert_bit_equal(weights(), weights("unbroken"))

    for path in Path().glob("rows.*"):
        path.unlink()
    cluster.run(*torchrun, "--nproc-per-node=1", *training)
    assert trained_rows() == EVERY_ROW


@pytest.fixture
def two_nodes():
    """For each of two new network namespaces, the prefix that runs a command in it."""
    with ExitStack() as stack:
        holders = []
        for _ in range(2):
            command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
            holders.append(
                stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            )
            assert holders[-1].stdout.readline()
        nodes = [["nsenter", "--net", f"--target={holder.pid}"] for holder in holders]
        run(*nodes[0], "ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", holders[1].pid)
        for number, node in enumerate(nodes, 1):
            run(*node, "ip", "address", "add", f"192.0.2.{number}/24", "dev", "cable")
            for interface in ("lo", "cable"):
                run(*node, "ip", "link", "set", interface, "up")
        yield nodes


def test_two_nodes_by_hand_each_start_their_ranks(cluster, two_nodes):
    def start(node_rank):
        env = {
            "MASTER_ADDR": ("localhost", "192.0.2.1")[node_rank],
            "MASTER_PORT": "29500",
            "NODE_RANK": str(node_rank),
        }
        command = cluster.training(num_nodes=2, devices=2, launcher="fork", max_steps=2)
        return run(*two_nodes[node_rank], "env", "-u", "GLOO_SOCKET_IFNAME", *command, env=env).stdout

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(start, range(2))
    assert "4 ranks on 2 nodes" in first
    assert "cannot reach the watchdog" not in second
    elsewhere(fit, devices=4, launcher="spawn", max_steps=2)
    assert noted("rows") == noted("rows", "unbroken")
    torch.testing.assert_close(weights(), weights("unbroken"), rtol=0, atol=1e-5)
