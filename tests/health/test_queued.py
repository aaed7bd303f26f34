"""Collectives that return once they are queued, as all of NCCL's do."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.health.probe import Status
from tests.health.test_diagnosis import judge, waiting


def disagree(strategy, other_call):
    value = torch.ones(4)
    if strategy.rank == 0:
        dist.all_reduce(value, async_op=True).wait()
    elif other_call == "broadcast":
        dist.broadcast(value, 0, async_op=True).wait()
    else:
        strategy.barrier()


@pytest.mark.parametrize("other_call", ["broadcast", "barrier"])
def test_different_calls_are_named_though_they_have_returned(other_call):
    strategy = rankwise.connect(strategy="ddp_spawn", devices=2, report_after=0.5, timeout=30)
    with pytest.raises(rankwise.RankFailedError, match="different collectives") as caught:
        strategy.launch(disagree, other_call)
    caught.match(r"rank 0: gloo:all_reduce of 4 values, queued before .*test_queued\.py")
    caught.match(rf"rank 1: (gloo:)?{other_call}")


BEHIND = Status(line="a.py:1", counts={"group 0": 9}, still=1000, idle=1000, pending={"0 8": "nccl:broadcast"})


def test_a_gpu_that_runs_behind_is_no_fault():
    assert judge(BEHIND, BEHIND) is None
    assert judge(BEHIND, replace(BEHIND, pending={"0 9": "nccl:all_reduce"})) is None
    done = waiting("barrier", {"group 0": 9, "barrier": 1}, idle=100)
    assert judge(BEHIND, done) is None
    assert judge(replace(BEHIND, blocked=1000, operation="torch.distributed.broadcast_object_list"), done) is None


def test_a_queued_call_names_the_rank_that_never_made_it():
    assert judge(replace(BEHIND, still=1800), Status(counts={"group 0": 7})).rank == 1
    left = judge(BEHIND, Status(finished=True, counts={"group 0": 7}))
    assert "rank 1 had finished while rank 0 waited in nccl:broadcast, queued before a.py:1" in left.summary
