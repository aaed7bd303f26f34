"""Two processes of two threads, as on a TPU v2 or v3. The launcher and the host's group need no torch-xla."""

import os

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.collectives.torch_group import TorchCollective
from rankwise.collectives.xla_group import join_hosts
from rankwise.errors import RankFailedError
from rankwise.launchers.xla import Threads


class TwoThreadsAProcess(rankwise.Strategy):
    def make_launcher(self):
        return Threads(super().make_launcher(), 2)

    def open_collective(self, rendezvous):
        return TorchCollective(self.device, join_hosts(rendezvous, self.plan.options.timeout))


def launch(function, *args):
    strategy = TwoThreadsAProcess(launcher="spawn", timeout=60)
    return rankwise.connect(strategy=strategy, accelerator="cpu", devices=4).launch(function, *args)


def _describe(strategy, argument):
    argument += strategy.rank
    total = argument.clone()
    dist.all_reduce(total)
    return strategy.gather_objects((os.getpid(), dist.get_rank(), argument.item(), total.item()))


def test_each_thread_has_its_own_rank_arguments_and_default_group():
    processes, ranks, arguments, totals = zip(*launch(_describe, torch.tensor(10)), strict=True)

    assert processes[0] == processes[1] != processes[2] == processes[3]
    assert (ranks, arguments, totals) == ((0, 1, 2, 3), (10, 11, 12, 13), (46,) * 4)


def _last_rank_raises(strategy):
    if strategy.rank == 3:
        raise ValueError("a bad batch")
    strategy.barrier()


def test_a_failure_names_the_threads_rank():
    with pytest.raises(RankFailedError, match="ValueError: a bad batch") as caught:
        launch(_last_rank_raises)

    assert caught.value.rank == 3
