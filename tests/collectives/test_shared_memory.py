import os
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.collectives import segment
from rankwise.collectives.rendezvous import LONGEST_SUSPENSION
from rankwise.collectives.shared_memory import SharedMemory
from rankwise.collectives.torch_group import TorchCollective

SIZES = (0, 1, 1000, 2**18 + 1, 700_001)  # from nothing to several slots, with a ragged end


def launch(function, devices=2, **options):
    return rankwise.connect(strategy="ddp_spawn", accelerator="cpu", devices=devices, timeout=60, **options).launch(
        function
    )


def values(rank, size, dtype):
    return (torch.randn(size, generator=torch.Generator().manual_seed(rank)) * 3).to(dtype)


def compare_with_one_process(strategy):
    shared, ranks = strategy.collective.shared, range(strategy.world_size)
    for size in SIZES:
        for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int64):
            parts = [values(rank, size, dtype) for rank in ranks]
            for op, combine in (("sum", torch.add), ("max", torch.maximum), ("product", torch.mul)):
                own, expected = parts[strategy.rank].clone(), parts[0]
                for part in parts[1:]:
                    expected = combine(expected, part)
                shared.all_reduce(own, op)
                assert torch.equal(own, expected), (size, dtype, op)
            assert torch.equal(shared.all_gather(parts[strategy.rank]), torch.stack(parts))
            rows = torch.zeros(strategy.world_size, size, dtype=dtype)
            rows[strategy.rank] = parts[strategy.rank]
            shared.all_gather(rows[strategy.rank], rows.view(-1))
            assert torch.equal(rows, torch.stack(parts))
            rows = torch.stack([parts[(strategy.rank + 2 * chunk) % len(parts)] for chunk in ranks])
            shared.reduce_scatter(rows.view(-1), rows[strategy.rank])
            chunks = [parts[(rank + 2 * strategy.rank) % len(parts)] for rank in ranks]
            assert torch.equal(rows[strategy.rank], sum(chunks[1:], chunks[0])), (size, dtype)
            own = parts[strategy.rank].clone()
            shared.broadcast(own, 1)
            assert torch.equal(own, parts[1])
    return strategy.gather_objects("compared")


@pytest.mark.parametrize("devices", [2, 3, 5])
def test_every_rank_gets_the_bits_of_one_process(devices):
    assert launch(compare_with_one_process, devices) == ["compared"] * devices


def average_awkward_tensors(strategy):
    shared, found = strategy.collective.shared, {}
    for threads in (1, 2):
        torch.set_num_threads(threads)
        for size in (3, 100_001):
            near_overflow = torch.full((size,), 60_000.0 - 9_600 * strategy.rank, dtype=torch.float16)
            conjugated = torch.full((size,), complex(strategy.rank, 3 * strategy.rank)).conj()
            for tensor in (near_overflow, conjugated):
                shared.all_reduce(tensor, "sum", divisor=strategy.world_size)
                found.setdefault(tensor.dtype, set()).update(tensor.tolist())
    return strategy.gather_objects(found)


def test_an_average_neither_overflows_nor_drops_a_conjugation():
    for found in launch(average_awkward_tensors, devices=3):
        assert list(found[torch.float16]) == [pytest.approx(50_400, rel=1e-3)]
        assert found[torch.complex64] == {1 - 3j}


def reduce_numbers(strategy):
    reduce, rank = strategy.collective.reduce_numbers, strategy.rank
    return strategy.gather_objects(
        [
            reduce(numbers * repeats, op, dtype)
            for repeats in (0, 1, 500)  # the most go as a tensor
            for numbers, op, dtype in (
                ([2.0**-40 * rank, 1], "sum", torch.float64),
                ([rank, -rank], "max", torch.int32),
            )
        ]
    )


def test_numbers_are_reduced_exactly():
    expected = [numbers * repeats for repeats in (0, 1, 500) for numbers in ([2.0**-40 * 3, 3], [2, 0])]

    assert launch(reduce_numbers, devices=3) == [expected] * 3


def reduce_unequally_many_numbers(strategy):
    strategy.collective.reduce_numbers([1] * (1 + strategy.rank), "max", torch.int32)


def test_numbers_do_not_pair_up_with_another_collective():
    with pytest.raises(rankwise.RankwiseError, match="different collectives"):
        launch(reduce_unequally_many_numbers)


def reduce_many_times(strategy):
    return [strategy.reduce(step * (strategy.rank + 1), "sum") for step in range(3000)]


def test_a_slot_is_never_refilled_before_all_have_read_it():
    assert launch(reduce_many_times, devices=3) == [step * 6 for step in range(3000)]


def describe_segment(strategy):
    shared = strategy.collective.shared
    if shared is None:
        return None, strategy.reduce(1, "sum")
    (mapping,) = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:rankwise" in line]
    return mapping, len(shared.segment.payload)


def test_the_segment_has_no_name_and_a_bounded_size():
    mapping, size = launch(describe_segment)

    assert mapping.endswith("(deleted)")
    assert size < 5 * 2**20


def test_switched_off_gloo_carries_everything():
    assert launch(describe_segment, shared_memory=False) == (None, 2)


def open_under_other_conditions(strategy):
    def opened():
        return SharedMemory.open(TorchCollective(strategy.device, dist.group.WORLD), 10, pytest.fail)

    segment.usable_cores = lambda: 1
    spins_when_crowded = opened().segment.spins
    if strategy.rank == 1:
        segment._map = lambda path, size: None
    one_cannot_map = opened()
    segment.host_identity = lambda: (f"host{strategy.rank}",)
    return strategy.gather_objects((spins_when_crowded, one_cannot_map, opened()))


def test_crowded_ranks_sleep_and_all_fall_back_together():
    assert launch(open_under_other_conditions) == [(False, None, None)] * 2


def wait_for_a_dead_peer(strategy):
    """The peer is a child of this rank, so that no launcher or watchdog notices first."""
    shared = strategy.collective.shared
    if strategy.rank == 1:
        return None
    if (peer := os.fork()) == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    stand_in = segment.Segment(segment.mmap.mmap(-1, 4096), 0, [os.getpid(), peer], timeout=60)
    segment._libc().sem_init(stand_in._rounds[0][1], 1, 0)
    with pytest.raises(rankwise.RankFailedError) as failure:
        stand_in.meet()
    return shared is not None and str(failure.value)


def test_a_dead_peer_is_noticed():
    assert launch(wait_for_a_dead_peer) == "rank 1 ended while rank 0 was waiting for it."


def timeouts_of_a_second_launch(strategy):
    def timeouts(inner):
        groups = (inner.collective.group, inner.collective.cpu_group)
        limits = [group._get_backend(inner.device).options._timeout.total_seconds() for group in groups]
        return [*(limit - LONGEST_SUSPENSION for limit in limits), inner.collective.shared.segment.timeout]

    return rankwise.connect(strategy="ddp", accelerator="cpu", devices=2, timeout=7200).launch(timeouts)


def test_a_later_launch_on_the_same_ranks_gets_its_own_timeout():
    assert launch(timeouts_of_a_second_launch) == [7230] * 3  # the watchdog gets 30 s to speak first


def go_on_after_an_interrupted_wait(strategy):
    def interrupt(*_):
        raise TimeoutError

    alone = SharedMemory.open(TorchCollective(strategy.device, dist.group.WORLD), 10, pytest.fail)
    if strategy.rank == 1:
        return dist.barrier()
    signal.signal(signal.SIGALRM, interrupt)
    with pytest.raises(TimeoutError):
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        alone.all_reduce(torch.ones(1), "sum")
    with pytest.raises(rankwise.RankwiseError) as failure:
        alone.all_reduce(torch.ones(1), "sum")
    dist.barrier()
    return str(failure.value)


def test_a_rank_that_left_a_collective_halfway_cannot_enter_another():
    assert "interrupted an earlier collective on rank 0" in launch(go_on_after_an_interrupted_wait)


def reduce_a_dict_of_metrics(strategy):
    metrics = {name: torch.tensor(float(name + strategy.rank)) for name in range(10)}
    with patch.object(SharedMemory, "all_reduce", autospec=True, side_effect=SharedMemory.all_reduce) as rounds:
        reduced = strategy.reduce({"rows": 1 + strategy.rank, "curve": torch.full((2,), strategy.rank), **metrics})
    return {name: torch.as_tensor(value).tolist() for name, value in reduced.items()}, rounds.call_count


def test_scalars_of_one_dtype_are_reduced_in_one_round():
    expected = {"rows": 1.5, "curve": [0.5, 0.5], **{name: name + 0.5 for name in range(10)}}
    assert launch(reduce_a_dict_of_metrics) == (expected, 3)
