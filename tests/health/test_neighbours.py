"""Other jobs, the scheduler's pauses and a data set's own programs."""

import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import rankwise
from rankwise.clusters import Layout, Topology
from rankwise.collectives import rendezvous, torch_group
from tests.health.jobs import in_processes, like_torchrun
from tests.launchers.survivors import eventually


def join_after_the_intruder():
    """The intruder comes while the job still has room for it."""
    if os.environ.get("LATE"):
        eventually(Path("refused").exists)
    try:
        return rankwise.connect(strategy="ddp", timeout=60).launch(lambda job: job.gather_objects(os.environ["NAME"]))
    finally:
        Path("refused").touch()


def like_srun(job, rank, port):
    step = {"JOB_ID": job, "STEP_ID": 0, "STEP_NODELIST": "localhost", "STEP_TASKS_PER_NODE": 2, "STEP_NUM_TASKS": 2}
    step |= {"STEP_NUM_NODES": 1, "NODEID": 0, "PROCID": rank, "LOCALID": rank}
    return {f"SLURM_{name}": str(value) for name, value in step.items()} | {"MASTER_PORT": port}


@pytest.mark.parametrize("started_by", ["srun", "hand"])
def test_another_jobs_rank_is_refused_and_cannot_take_a_free_place(started_by):
    by_hand = like_torchrun(2)

    def rank_of(job, rank):
        own = like_srun(job, rank, by_hand[0]["MASTER_PORT"])
        return (own if started_by == "srun" else by_hand[rank] | {"RANKWISE_JOB_KEY": job}) | {"NAME": job}

    *ours, intruder = in_processes(
        [rank_of("101", 0), rank_of("101", 1) | {"LATE": "1"}, rank_of("102", 1)], join_after_the_intruder
    )

    assert ours == [["101", "101"]] * 2
    assert isinstance(intruder, rankwise.ConfigurationError)
    assert "found another job at" in str(intruder)


@pytest.mark.parametrize(
    ("variables", "is_alone"),
    [
        ({"GLOO_SOCKET_IFNAME": "ib0"}, True),
        ({"NCCL_SOCKET_IFNAME": "eth,ib"}, True),
        ({"NCCL_SOCKET_IFNAME": "^ib"}, False),
        ({"GLOO_SOCKET_IFNAME": "eth0"}, False),
        ({}, False),
    ],
)
def test_rank_zero_listens_on_the_chosen_interface_alone(variables, is_alone, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    os.environ.update(variables)
    card = psutil.net_if_addrs()["lo"][0]._replace(address="192.0.2.1")
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"ib0": [card]})
    monkeypatch.setattr(socket, "create_server", lambda address, **_: address)

    bound = rendezvous.listen(Layout(topology=Topology(world_size=2, num_nodes=2), address="192.0.2.1"), 7)

    assert bound == ("192.0.2.1" if is_alone else "", 7)


def wait_through_a_suspension(strategy, collective):
    pids = strategy.gather_objects(os.getpid())
    if strategy.rank == 1:
        time.sleep(0.2)
        script = 'kill -STOP "$@"; sleep 3; kill -CONT "$@"'
        subprocess.run(["sh", "-c", script, "sh", *map(str, pids)], check=True)
        time.sleep(0.2)
    if collective == "ours":
        return strategy.reduce(1, "sum")
    dist.all_reduce(ones := torch.ones(1))
    return ones.item()


def suspend_twice():
    torch_group.AFTER_THE_WATCHDOG = 0  # so that the pause need not last half a minute
    job = rankwise.connect(strategy="ddp", timeout=60)
    job.launch(lambda _: None)  # start-up may take longer than the timeout below
    job = rankwise.connect(strategy="ddp", timeout=2.5)
    return [job.launch(wait_through_a_suspension, collective) for collective in ("ours", "torch's")]


def test_a_job_that_is_suspended_for_longer_than_its_timeout_goes_on():
    assert in_processes(like_torchrun(2), suspend_twice) == [[2, 2]] * 2


class Programs:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        masks = subprocess.run(["grep", "^Sig[BI]", "/proc/self/status"], capture_output=True, text=True, check=True)
        if (fork := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        return masks.stdout, os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])


def first_rows(strategy):
    return [next(iter(strategy.shard(DataLoader(Programs(), None, num_workers=count)))) for count in (0, 1)]


@pytest.mark.parametrize(("devices", "launcher"), [(1, None), (2, "spawn")])
def test_programs_that_a_data_set_starts_handle_signals_as_they_would_without_us(devices, launcher):
    expected = Programs()[0]

    found = rankwise.connect(accelerator="cpu", devices=devices, launcher=launcher).launch(first_rows)

    assert [tuple(row) for row in found] == [expected] * 2
