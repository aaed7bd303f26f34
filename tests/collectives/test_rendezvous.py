import ipaddress
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import rankwise
from tests.health.jobs import free_port, in_processes, like_torchrun
from tests.launchers.survivors import eventually


def launch(function, *args, **options):
    return rankwise.connect(strategy="ddp_spawn", devices=2, timeout=60, **options).launch(function, *args)


def listening_addresses(strategy):
    sockets = psutil.Process().net_connections("inet")
    return strategy.gather_objects([each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN])


def test_a_job_on_one_node_listens_on_loopback_only(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("MASTER_ADDR", socket.gethostname())
    first, second = launch(listening_addresses)
    assert len(first) >= len(second) + 2 > 2  # gloo's on both, and on rank zero the store and the watchdog
    assert all(ipaddress.ip_address(address).is_loopback for address in first + second)


def overlap(strategy, job):
    Path(f"job{job}").touch()
    eventually(lambda: len(list(Path().glob("job*"))) == 3)
    return os.environ["MASTER_PORT"], strategy.reduce(job, "sum")


def test_jobs_that_run_at_once_keep_apart():
    with ThreadPoolExecutor(3) as pool:
        ports, sums = zip(*pool.map(lambda job: launch(overlap, job), range(3)), strict=True)
    assert len(set(ports)) == 3
    assert sums == (0, 2, 4)


def test_a_port_that_is_taken_is_refused_before_any_rank_starts(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("MASTER_PORT", str(taken.getsockname()[1]))
        with pytest.raises(rankwise.ConfigurationError, match=r"cannot listen on port \d+.*Set MASTER_PORT"):
            launch(overlap, 0)


def count_ranks(strategy):
    return strategy.reduce(1, "sum")


def around_the_users_own_groups(users_first):
    counts = []
    if users_first:
        dist.init_process_group("gloo")
    for _ in range(2):
        counts.append(rankwise.connect(strategy="ddp", timeout=60).launch(count_ranks))
        dist.barrier()
        if users_first:
            return counts * 3
        dist.destroy_process_group()
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    dist.barrier()
    return [*counts, total.item()]


@pytest.mark.parametrize("users_first", [True, False])
def test_users_own_groups_share_the_port(users_first):
    assert in_processes(like_torchrun(2), around_the_users_own_groups, users_first) == [[2, 2, 2]] * 2


def join_and_count():
    return rankwise.connect(strategy="ddp", timeout=60).launch(count_ranks)


def test_a_store_that_outlives_its_ranks_serves_new_ones_with_the_same_restart_count():
    port = free_port()
    listener = socket.create_server(("127.0.0.1", port))
    agent = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    for size in (2, 3):
        served = {"MASTER_PORT": str(agent.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        assert in_processes([env | served for env in like_torchrun(size)], join_and_count) == [size] * size


def fork_twice_on_two_nodes():
    strategy = rankwise.connect(strategy="ddp_fork", devices=2, num_nodes=2, timeout=60)
    return [strategy.launch(count_ranks) for _ in range(2)]


def test_nodes_that_launch_twice_meet_twice_on_one_port():
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    nodes = [common | {"NODE_RANK": node} for node in "01"]
    assert in_processes(nodes, fork_twice_on_two_nodes) == [[4, 4]] * 2
