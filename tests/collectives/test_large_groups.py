"""Beyond eight ranks, bookkeeping takes other ways. They give the same answers, in bytes that grow as log W."""

import math
import resource
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import rankwise
from benchmarks import scale
from benchmarks.simulation import costs, on_simulated_ranks
from rankwise.checkpoints.failures import reported
from rankwise.health import supervision, timings
from rankwise.health.diagnosis import Limits
from rankwise.strategies import reports
from tests.collectives.test_base import CALLS
from tests.strategies.tokens import CLIP, SKIP_LATE, Tagger, assert_same, make_rows, mean_over_tokens, one_process, sgd

ENVELOPE = 256


@pytest.mark.parametrize(
    ("prepare", "each_round", "once"),
    [
        (scale.control, ENVELOPE, 0),
        (scale.metrics, ENVELOPE + 168, 168),
        (scale.mean_over, 2 * ENVELOPE + 8, 8),
        (scale.fsdp_unit, ENVELOPE, 0),
        (scale.zero_gather, ENVELOPE, 0),
        (scale.used_parameters, 4 * scale.PARAMETERS, 0),
        (scale.error_check, ENVELOPE, 0),
        (scale.replica_check, 2 * ENVELOPE + 16, 0),
    ],
)
def test_what_a_rank_receives_grows_with_the_logarithm(prepare, each_round, once):
    for size in (9, 40):
        ranks, rounds = costs(size, prepare), math.ceil(math.log2(size))
        assert max(each.received for each in ranks) == rounds * each_round + once
        assert max(each.hops for each in ranks) <= 4 * rounds


def test_only_rank_zero_hears_every_position_and_an_order_that_all_have_drawn_stays_home():
    (first, *others), (first_of_more, *_) = costs(9, scale.position), costs(17, scale.position)
    assert {each.received for each in others} == {4 * ENVELOPE}
    assert first_of_more.received == pytest.approx(2 * first.received, rel=0.02)
    seeded, unseeded = (costs(9, partial(scale.sampler_order, seeded=each))[1] for each in (True, False))
    assert seeded.received < scale.ROWS < 8 * scale.ROWS < unseeded.received


def test_timings_and_heartbeats_come_less_often_in_a_larger_job():
    for size in (16, 40):
        assert costs(size, scale.timings_window)[1].received / timings.window_steps(size) < 700
    limits = Limits(timeout=1800, report_after=10, world_size=1024)
    assert 1024 / limits.interval <= 512
    assert limits.report_after + 2.5 * limits.interval <= 15  # a late first look, a late last one, and the review


def use_collectives(context):
    world, rank, size = context.world, context.rank, context.world_size
    for dtype in (torch.float32, torch.int32, torch.int64):
        for length in (1, 30, 31, 200, 20_000):  # on both sides of each limit
            rows = ((torch.arange(length) + torch.arange(size)[:, None]) % 5 - 2).to(dtype)
            assert torch.equal(world.reduce(rows[rank], "sum"), rows.sum(0, dtype=dtype))
            assert torch.equal(
                world.reduce(rows[rank], "min" if length % 2 else "max"), rows[0] * 0 + 2 - length % 2 * 4
            )
    assert world.reduce(2**53 + rank, "max") == 2**53 + size - 1
    assert world.reduce(torch.tensor(rank > 0), "min").item() is False
    assert world.reduce(math.nan if rank == 3 else 1.0, "max") != 1.0
    with torch.inference_mode():
        assert world.all_gather(world.reduce(torch.tensor(0.1) * rank)).unique().tolist() == [
            pytest.approx(0.05 * (size - 1))
        ]
        assert world.gather_on_first("x" * rank) == (["x" * each for each in range(size)] if rank == 0 else [])
    assert world.broadcast({"from": rank}, src=5) == {"from": 5}
    assert world.gather_objects(rank == 7) == [each == 7 for each in range(size)]
    first, second, *_ = world.gather_objects([1])
    assert first == second == [1] and first is not second
    assert (world.is_known_equal((1, "a")), world.is_known_equal(rank == size - 1)) == (True, False)
    with pytest.raises(rankwise.CheckpointError, match="on rank 7: OSError: full"), reported("save", "x", world):
        if rank == 7:
            raise OSError("full")
    for (name, lone), (_, common) in zip(CALLS[1::3], CALLS[::3], strict=True):
        with pytest.raises(rankwise.RankwiseError) as raised:
            (lone if rank == 1 else common)(world)
        assert f"rank 1: {name}" in str(raised.value)


def test_the_reports_before_backward_are_summed_up_unless_ranks_must_be_named():
    def exchange(context):
        rank = context.rank
        own = reports.RankReport(rank, False, False, True, False, True, True, False, 1 + rank, rank == 4)
        return [reports.exchange(context.world, each) for each in (own, own._replace(has_graph=rank != 2))]

    summary, whole = on_simulated_ranks(11, exchange)[3]
    assert [(each.items, each.labels_kept, each.labels_ignored) for each in summary] == [(27.5, 2, 1), (27.5, 11, 1)]
    assert [(each.items, each.has_graph) for each in whole] == [(rank, rank != 2) for rank in range(11)]


def shuffled(rows, seed):
    return DataLoader(rows, 1, shuffle=True, generator=torch.Generator().manual_seed(seed))


def train_save_and_resume(strategy, rows):
    use_collectives(strategy.context)
    counts = strategy.gather_objects(strategy.collective.cpu_group._get_sequence_number_for_group())
    assert len(set(counts)) == 1  # or the watchdog would take some ranks to be ahead
    for seed in (0, strategy.rank):
        seen = [int(batch["index"]) for batch in strategy.shard(shuffled(rows, seed), train=False)]
        assert seen == [int(batch["index"]) for batch in shuffled(rows, 0)][strategy.rank :: dist.get_world_size()]

    loader, is_resumed = DataLoader(rows, 1), False
    torch.manual_seed(strategy.rank)
    model, optimizer = strategy.setup(Tagger, sgd)
    for stop in (True, False):
        if is_resumed:
            torch.manual_seed(strategy.rank)
            strategy.load("saved.ckpt", model=model, optimizer=optimizer)
            assert torch.initial_seed() == 100 + strategy.rank
        for batch in strategy.shard(loader):
            loss, count = mean_over_tokens(model, batch)
            strategy.backward(None if batch["fate"] == SKIP_LATE else loss, mean_over=count)
            strategy.step(optimizer, clip_norm=CLIP)
            if stop:
                torch.manual_seed(100 + strategy.rank)
                strategy.save("saved.ckpt", model=model, optimizer=optimizer)
                is_resumed = True
                break
    return model.state_dict()


@pytest.mark.filterwarnings("ignore:.*shuffle=False")
def test_nine_real_ranks_over_gloo_give_what_one_process_does():
    rows = make_rows(27, empty={3}, fates={13: SKIP_LATE})
    strategy = rankwise.connect(strategy="ddp_spawn", accelerator="cpu", devices=9, shared_memory=False, timeout=90)
    assert_same(strategy.launch(train_save_and_resume, rows), one_process(rows, 9))


def test_a_large_job_raises_the_soft_limit_on_open_files(monkeypatch):
    asked = []
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, 4096))
    monkeypatch.setattr(resource, "setrlimit", lambda kind, limits: asked.append(limits))
    for size in (8, 256, 1024):
        supervision.allow_open_files(size)
    assert asked == [(2176, 4096), (4096, 4096)]
