"""Ranks that do not fit together, the network that they meet on, and the life of their groups."""

import atexit
import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.accelerators.cpu import CPU
from rankwise.collectives.rendezvous import LONGEST_SUSPENSION
from rankwise.collectives.torch_group import subgroup
from tests.clusters.plans import plan_for
from tests.health.jobs import in_processes, like_torchrun
from tests.launchers.survivors import eventually


def count_ranks(strategy):
    return strategy.reduce(1, "sum")


def join():
    return rankwise.connect(strategy="ddp", timeout=60).launch(count_ranks)


def refusals(environments):
    errors = in_processes(environments, join)
    assert all(isinstance(error, rankwise.ConfigurationError) for error in errors), errors
    (message,) = set(map(str, errors))
    return message


def test_ranks_that_disagree_on_the_world_size_are_all_refused():
    first, *others = like_torchrun(3, per_node=1)
    message = refusals([first | {"WORLD_SIZE": "2"}, *(env | {"RANK": "2", "WORLD_SIZE": "3"} for env in others)])
    assert "disagree on the world size: rank 0 counts 2 ranks" in message
    assert "rank 2 counts 3 ranks" in message


def test_two_claims_to_one_rank_are_refused_on_all_ranks():
    assert "2 processes claim to be rank 1" in refusals(like_torchrun(3, [0, 1, 1]))


class Other(CPU):
    name = "other"


def join_on_what_there_is():
    return rankwise.connect(strategy="ddp", accelerator=Other() if "OTHER" in os.environ else "cpu").launch(count_ranks)


def test_ranks_on_different_types_of_device_are_refused():
    first, second = like_torchrun(2)
    for error in in_processes([first, second | {"OTHER": "1"}], join_on_what_there_is):
        assert "same type of device, but rank 0 runs on cpu and rank 1 runs on other" in str(error)


def train_until_the_stray_has_gone(strategy):
    Path("training").touch()
    eventually(Path("refused").exists)
    return count_ranks(strategy)


def join_late_if_stray():
    if "STRAY" not in os.environ:
        return rankwise.connect(strategy="ddp", timeout=60).launch(train_until_the_stray_has_gone)
    eventually(Path("training").exists)
    atexit.register(Path("refused").touch)
    return join()


def test_a_process_too_many_is_refused_and_the_job_goes_on():
    first, second = like_torchrun(2)
    *counts, stray = in_processes([first, second, second | {"STRAY": "1"}], join_late_if_stray)
    assert counts == [2, 2]
    assert "has all its 2 ranks already" in str(stray)


def interfaces(strategy=None):
    return {name: value for name, value in os.environ.items() if name.endswith("_SOCKET_IFNAME")}


def timeouts(strategy):
    part = subgroup(strategy.collective, [0, 0, 1], strategy.plan.options.timeout)
    groups = (strategy.collective.group, strategy.collective.cpu_group, part.group, part.cpu_group)
    return {
        group._get_backend(torch.device("cpu")).options._timeout.total_seconds() - LONGEST_SUSPENSION
        for group in groups
    }


def note_group_at_exit():
    atexit.register(lambda: Path(f"rank{os.environ['RANK']}").write_text(str(dist.is_initialized())))


def launch_three_times():
    note_group_at_exit()
    del os.environ["GLOO_SOCKET_IFNAME"]
    limits = [rankwise.connect(strategy="ddp", timeout=seconds).launch(timeouts) for seconds in (70, 7000)]
    return limits, rankwise.connect(strategy="ddp").launch(interfaces), interfaces()


def test_later_launches_get_their_timeout_and_interface_and_nothing_is_left_behind():
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    assert in_processes(like_torchrun(3), launch_three_times) == [([{100}, {7030}], loopback, {})] * 3
    assert [Path(f"rank{rank}").read_text() for rank in range(3)] == ["False"] * 3


def fail_while_destroying_hangs(strategy):
    dist.destroy_process_group = lambda: time.sleep(1000)  # as NCCL's does, with a collective in its queue
    note_group_at_exit()
    raise ValueError("a bad row")


def test_a_failed_rank_ends_though_its_group_cannot_be_destroyed():
    with pytest.raises(rankwise.RankFailedError, match="a bad row"):
        rankwise.connect(strategy="ddp_spawn", devices=2).launch(fail_while_destroying_hangs)
    assert [Path(f"rank{rank}").read_text() for rank in range(2)] == ["True"] * 2


def address_from(typed):
    return plan_for({"MASTER_ADDR": typed, "MASTER_PORT": 29500, "NODE_RANK": 1}, num_nodes=2).layout.address


@pytest.mark.parametrize(
    "typed", ["a:29500", "tcp://a", "a[1-2]", "a\nb", "a,b", '"a"', "$HEAD", " ", "[::1]:80", "10.0.0.256", "-"]
)
def test_an_address_that_can_name_no_host_is_refused(typed):
    with pytest.raises(rankwise.ConfigurationError, match=r"is no host name or IP address\. Set MASTER_ADDR"):
        address_from(typed)


def test_an_address_is_cleaned():
    typed = ["node_1.example.\r", " 10.0.0.1", "[fd00::1]", "fe80::1%ib0"]
    assert list(map(address_from, typed)) == ["node_1.example.", "10.0.0.1", "fd00::1", "fe80::1%ib0"]
