"""Stopping a plain loop anywhere, and going on under any world size and batch size."""

import io
import random
from collections import Counter
from itertools import islice

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.data.rows import (
    Buckets,
    CountsItsEpochs,
    Entropy,
    OwnGenerator,
    Rows,
    StatefulStream,
    Stream,
    flat,
    ids,
    on_ranks,
    our_warnings,
    seed,
    steps,
)

FORK = {"multiprocessing_context": "fork"}
SHARED = {
    "in order": lambda rows, size, _: DataLoader(Rows(rows), size),
    "shuffled": lambda rows, size, _: DataLoader(Rows(rows), size, shuffle=True),
    "generator": lambda rows, size, _: DataLoader(Rows(rows), size, shuffle=True, generator=torch.Generator()),
    "weighted": lambda rows, size, _: DataLoader(Rows(rows), size, sampler=WeightedRandomSampler([1] * rows, rows)),
    "unseeded numpy": lambda rows, size, _: DataLoader(Rows(rows), size, sampler=OwnGenerator(rows)),
    "counting": lambda rows, size, _: DataLoader(Rows(rows), size, sampler=CountsItsEpochs(rows)),
    "stateful": lambda rows, size, _: StatefulDataLoader(Rows(rows), size, shuffle=True),
}
OTHERS = {
    "entropy": lambda rows, size, _: DataLoader(Rows(rows), size, sampler=Entropy(rows)),
    "buckets": lambda rows, size, _: DataLoader(Rows(rows), batch_sampler=Buckets(rows)),
    "own sampler": lambda rows, size, at: DataLoader(
        Rows(rows), size, sampler=DistributedSampler(range(rows), at.world_size, at.rank)
    ),
    "stream": lambda rows, size, at: DataLoader(Stream(range(at.rank, rows, at.world_size)), size),
    "stateful stream": lambda rows, size, at: StatefulDataLoader(
        StatefulStream(range(at.rank, rows, at.world_size)), size
    ),
    "workers": lambda rows, size, _: DataLoader(
        Rows(rows), size, shuffle=True, num_workers=1, persistent_workers=True, **FORK
    ),
    "stateful workers": lambda rows, size, _: StatefulDataLoader(Rows(rows), size, shuffle=True, num_workers=1, **FORK),
}
DEALT = {
    "whole": lambda rows, size, _: DataLoader(Stream(range(rows)), size),
    "whole, stateful": lambda rows, size, _: StatefulDataLoader(StatefulStream(range(rows)), size),
    "by worker": lambda rows, size, _: DataLoader(Stream(range(rows), by_worker=True), size, num_workers=2, **FORK),
    "same in workers": lambda rows, size, _: DataLoader(Stream(range(rows)), size, num_workers=2, **FORK),
}
LOADERS = SHARED | OTHERS | DEALT


def saved(strategy):
    file = io.BytesIO()
    torch.save(strategy.feed.state_dict(), file)
    return file.getvalue()


def run(strategy, cases):
    """For each case: from ``state`` if any, to the end of the third epoch, with a state after ``stop`` batches."""
    results = []
    for name, rows, size, stop, state in cases:
        strategy.feed = type(strategy.feed)(strategy.context)
        seed(strategy.rank + (100 if state else 0))
        loader = LOADERS[name](rows, size, strategy)
        result = {"epochs": [], "draws": [], "state": None}
        shard = strategy.shard(loader)
        if state:
            strategy.feed.load_state_dict(torch.load(io.BytesIO(state), weights_only=True))
        with our_warnings() as result["warnings"]:
            for epoch in range(1 if state else 0, 3):
                result["epochs"].append(batches := [])
                for batch in shard:
                    batches.append(batch.tolist())
                    result["draws"].append(torch.rand(()).item())
                    if epoch == 1 and len(batches) == stop:
                        result["state"] = saved(strategy)
                if epoch == 0 and stop == 0:
                    result["state"] = saved(strategy)
                result.setdefault("read", list(getattr(loader.dataset, "read", [])))
        results.append(result)
    return results


def launch(devices, cases, **options):
    """By case, then by rank."""
    return list(zip(*on_ranks(devices, run, cases, **options), strict=True))


def epoch(ranks, number):
    return steps([rank["epochs"][number] for rank in ranks])


def resumed_cases(cases, first, sizes=None):
    sizes = sizes or [case[2] for case in cases]
    return [
        (case[0], case[1], size, 1, ranks[0]["state"]) for case, ranks, size in zip(cases, first, sizes, strict=True)
    ]


def assert_goes_on_alike(cases, first, second):
    for (name, _, _, stop, _), before, after in zip(cases, first, second, strict=True):
        for unbroken, resumed in zip(before, after, strict=True):
            assert resumed["epochs"] == [unbroken["epochs"][1][stop:], unbroken["epochs"][2]], (name, stop)
            assert resumed["draws"] == unbroken["draws"][len(unbroken["epochs"][0]) + stop :], (name, stop)
            if name != "stream" and name not in DEALT and "workers" not in name:
                assert resumed["read"] == flat(resumed["epochs"][0]), (name, stop)
            assert not [message for message in resumed["warnings"] if "shuffle=False" not in message]


@pytest.mark.parametrize("devices", [1, 2])
def test_with_nothing_changed_rows_and_random_draws_go_on_alike_and_nothing_is_read_twice(devices):
    names = [name for name in SHARED | OTHERS if name != "entropy"]
    cases = [(name, 24, 6 // devices, stop, None) for name in names for stop in (0, 1, 4)]
    first = launch(devices, cases)
    assert_goes_on_alike(cases, first, launch(devices, resumed_cases(cases, first)))


def test_any_resume_point_world_size_and_batch_size_gives_the_rest_of_the_same_order():
    choose = random.Random(0)
    cases = []
    for name in list(SHARED) * 6:
        rows, size = choose.randint(13, 60), choose.randint(1, 4)
        cases.append((name, rows, size, choose.randint(1, (rows - 1) // (2 * size)), None))
    first = launch(2, cases)
    for devices in (1, 3):
        sizes = [choose.randint(1, 5) for _ in cases]
        second = launch(devices, resumed_cases(cases, first, sizes))
        for (name, rows, size, stop, _), before, after in zip(cases, first, second, strict=True):
            rest = flat(epoch(before, 1))[stop * 2 * size : rows]
            found = flat(epoch(after, 0))
            assert (found[: len(rest)], len(found)) == (rest, len(rest) + -len(rest) % devices), name
            assert flat(epoch(after, 1))[:rows] == flat(epoch(before, 2))[:rows] or name in ("shuffled", "weighted")
            assert all(rank["read"] == flat(rank["epochs"][0]) for rank in after)


def test_orders_that_cannot_be_drawn_again_lose_and_repeat_nothing_over_two_resumes():
    cases = [(name, 36, 3, 1, None) for name in ("entropy", "own sampler", "buckets")]
    first = launch(2, cases)
    second = launch(3, resumed_cases(cases, first, [2] * 3))
    third = launch(1, resumed_cases(cases, second, [5] * 3))
    for case, one, two, three in zip(cases, first, second, third, strict=True):
        assert sorted(epoch(one, 1)[0] + epoch(two, 0)[0] + flat(epoch(three, 0))) == list(range(36)), case[0]
        assert sorted(flat(epoch(three, 1))) == list(range(36))


def test_streams_that_ranks_split_themselves_start_over_with_a_warning_on_another_world_size():
    cases = [("stateful stream", 12, 2, 1, None)]
    ((after,),) = launch(1, resumed_cases(cases, launch(2, cases)))
    assert flat(after["epochs"][0]) == list(range(12))
    assert "starts over and rows will repeat" in after["warnings"][0]


def test_dealt_streams_resume_under_any_world_size():
    cases = [(name, 48, 3, 3, None) for name in DEALT]
    first = launch(2, cases, shard_streams=True)
    assert_goes_on_alike(cases, first, launch(2, resumed_cases(cases, first), shard_streams=True))
    second = launch(3, resumed_cases(cases, first, [2] * len(cases)), shard_streams=True)
    third = launch(1, resumed_cases(cases, second, [5] * len(cases)), shard_streams=True)
    for case, one, two, three in zip(cases, first, second, third, strict=True):
        seen = flat(epoch(one, 1)[:3]) + epoch(two, 0)[0] + flat(epoch(three, 0))
        assert Counter(seen) == Counter(range(48)), case[0]


def test_the_entry_does_not_grow_with_a_shuffled_dataset():
    def size_at(strategy, rows):
        batches = iter(strategy.shard(DataLoader(range(rows), rows // 4, shuffle=True)))
        next(batches)
        return len(saved(strategy))

    (small,), (large,) = on_ranks(1, size_at, 100), on_ranks(1, size_at, 200_000)
    assert large < small + 1000 < 100_000


def train(strategy, path, resume, shard_first):
    seed(1 + strategy.rank + 10 * resume)
    model, optimizer = strategy.setup(
        lambda: nn.Sequential(nn.Linear(1, 16), nn.Dropout(0.5), nn.Linear(16, 1)),
        lambda model: torch.optim.SGD(model.parameters(), 0.01, momentum=0.9),
    )
    loader, step = DataLoader(Rows(22), 2, shuffle=True), 0
    early = strategy.shard(loader) if shard_first else None
    if resume:
        step = strategy.load(path, model=model, optimizer=optimizer)["step"]
    while step < 16:
        for batch in islice(strategy.shard(loader) if early is None else early, 16 - step):
            strategy.backward(model(batch[:, None] / 22).square().mean())
            strategy.step(optimizer)
            step += 1
            if step == 8 and not resume:
                strategy.save(path, model=model, optimizer=optimizer, step=step)
    return ids(model.state_dict().values())


def unbroken_and_resumed(strategy, path):
    results = []
    for resume, shard_first in ((False, False), (True, False), (True, True)):
        strategy.feed = type(strategy.feed)(strategy.context)
        results.append(train(strategy, path, resume, shard_first))
    return results


def test_save_and_load_are_bit_equal_with_dropout_whether_load_comes_before_or_after_shard(tmp_path):
    unbroken, load_first, shard_first = on_ranks(2, unbroken_and_resumed, tmp_path / "mid.ckpt")[0]
    assert load_first == unbroken
    assert shard_first == unbroken
