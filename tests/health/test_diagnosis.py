"""Situations that are hard to stage, above all those that look like a deadlock and are none."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from rankwise.diagnostics.wording import name_ranks
from rankwise.health.diagnosis import JobState, Limits, report, verdict
from rankwise.health.probe import PREPARATION, Status


def waiting(operation, counts, seconds=100, idle=0):
    return Status(operation=operation, awaited=operation, counts=counts, still=seconds, blocked=seconds, idle=idle)


def judge(*statuses, **job):
    limits = Limits(timeout=1800, report_after=60, world_size=len(statuses))
    return verdict(JobState(statuses=dict(enumerate(statuses)), **job), limits)


def test_ranks_that_await_each_other_are_stuck_once_that_has_lasted():
    assert (
        "different collectives" in judge(waiting("barrier", {"barrier": 1}), waiting("reduce", {"reduce": 1})).summary
    )
    assert judge(waiting("barrier", {"barrier": 1}), waiting("reduce", {"reduce": 1}, seconds=1)) is None


@given(st.lists(st.sampled_from(["barrier", "reduce", "broadcast"]), min_size=1), st.lists(st.integers(0), min_size=2))
def test_ranks_at_different_points_of_one_program_are_never_stuck(program, positions):
    def at(position):
        done = program[: position % len(program) + 1]
        return waiting(done[-1], {name: done.count(name) for name in done} | {"group 0": len(done)}, idle=100)

    assert judge(*map(at, positions)) is None


def test_a_backward_pass_that_idles_is_stuck_only_if_it_has_issued_what_the_others_have():
    barrier = Status(operation="torch.distributed.barrier", counts={"group 0": 5}, still=99, blocked=99, idle=99)
    backward = replace(barrier, operation="gradient reduction", is_unsure=True)
    assert judge(barrier, replace(backward, counts={"group 0": 4})) is None
    assert judge(waiting("reduce", {"group 0": 5, "reduce": 1}, idle=99), backward) is None
    for issued in (5, 8):
        assert "different collectives" in judge(barrier, replace(backward, counts={"group 0": issued})).summary


def test_prepare_data_may_take_days_unless_its_rank_stops_answering():
    statuses = Status(), Status(operation=PREPARATION, still=200_000, blocked=200_000)
    assert judge(*statuses) is None
    assert judge(*statuses, silent={0: 30}) is None
    assert judge(*statuses, silent={0: 1800}).rank == 0


def test_a_rank_that_has_sent_more_messages_is_not_stranded_by_one_that_has_finished():
    finished, busy = Status(finished=True, counts={"group 0": 1}), Status(counts={"group 0": 2}, still=9000)
    assert judge(finished, busy) is None
    assert judge(finished, replace(busy, still=99), waiting("torch.distributed.recv", {"group 0": 3})) is None


def test_a_pipeline_that_waits_for_a_message_is_not_stuck():
    assert judge(waiting("torch.distributed.recv", {}, idle=100), waiting("barrier", {"barrier": 1}, idle=100)) is None


def test_a_group_is_compared_only_among_its_members():
    outsider = Status(finished=True, counts={"group 0": 4})
    assert (
        judge(outsider, waiting("reduce", {"group 0": 4, "group 1": 9}), Status(counts={"group 0": 4, "group 1": 8}))
        is None
    )


def test_finished_ranks_wait_for_ever_for_one_that_works_but_not_for_one_that_is_stopped():
    assert judge(Status(finished=True), Status(still=9000)) is None
    assert judge(Status(finished=True), Status(), silent={1: 1800}).rank == 1


def test_a_report_on_thousands_of_ranks_is_short_and_leads_with_the_odd_one():
    statuses = dict.fromkeys(range(4096), Status(blocked=61, operation="barrier", line="a.py:1", stack="same"))
    lines = report(JobState(statuses=statuses | {77: Status(line="b.py:2", stack="odd")})).splitlines()
    assert lines[0] == "rank 0 to rank 76 and rank 78 to rank 4095 waited 61 s for rank 77:"
    assert lines[1] == "  rank 77: missing, busy at b.py:2"
    assert len(lines) == 7


def test_scattered_ranks_are_cut_short():
    assert name_ranks([3, 1]) == "rank 1 and rank 3"
    assert name_ranks(range(0, 4096, 2)).endswith("rank 22 and others")


def test_a_gloo_call_that_all_have_queued_and_that_never_finishes_times_out():
    def behind(call, seconds):
        return [Status(still=seconds, line="train.py:9", pending={"0 1": call})] * 2

    assert judge(*behind("gloo:all_reduce", 1800)) is None
    assert "timed out" in judge(*behind("gloo:all_reduce", 1830)).summary
    assert judge(*behind("nccl:all_reduce", 1830)) is None  # NCCL keeps its own limit
