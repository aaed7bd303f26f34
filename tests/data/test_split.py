"""The plain loop's loaders on three ranks, against torch's own on one process."""

import gc
import random
from itertools import cycle, islice

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import CatMetric, MeanMetric, MetricCollection, SpearmanCorrCoef, SumMetric

import rankwise
from rankwise.data.lockstep import LoaderCursor
from rankwise.errors import ConfigurationError
from tests.data.rows import (
    Buckets,
    CountsItsEpochs,
    Endless,
    Entropy,
    OwnGenerator,
    Rows,
    Stream,
    flat,
    ids,
    on_ranks,
    our_warnings,
    seed,
    steps,
)

RANKS = 3


class Doubling(DataLoader):
    """Its constructor cannot be called again from its attributes."""

    def __init__(self, rows, size):
        super().__init__(Rows(rows), size, shuffle=True)

    def __iter__(self):
        for batch in super().__iter__():
            yield batch * 2


class Serving(DataLoader):
    def __init__(self, inner):
        super().__init__(inner.dataset)
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        return iter(self.inner)


class Reversing:
    def __init__(self, sampler):
        self.inner = {"sampler": sampler}

    def __len__(self):
        return len(self.inner["sampler"])

    def __iter__(self):
        return ([row] for row in reversed(list(self.inner["sampler"])))


LOADERS = {
    "in order": lambda size: DataLoader(Rows(20), size),
    "shuffled": lambda size: DataLoader(Rows(20), size, shuffle=True),
    "drop_last": lambda size: DataLoader(Rows(20), size, shuffle=True, drop_last=True),
    "generator": lambda size: DataLoader(Rows(18), size, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "weighted": lambda size: DataLoader(Rows(9), size, sampler=WeightedRandomSampler(range(1, 10), 21)),
    "subset": lambda size: DataLoader(Rows(40), size, sampler=SubsetRandomSampler(range(5, 26))),
    "numpy": lambda size: DataLoader(Rows(21), size, sampler=OwnGenerator(21, seed=1)),
    "counting": lambda size: DataLoader(Rows(21), size, sampler=CountsItsEpochs(21)),
    "batches as sampler": lambda size: DataLoader(
        Rows(21), None, sampler=BatchSampler(RandomSampler(range(21)), size, False)
    ),
    "subclass": lambda size: Doubling(21, size),
    "stateful": lambda size: StatefulDataLoader(Rows(21), size, shuffle=True),
    "workers": lambda size: DataLoader(
        Rows(21), size, shuffle=True, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    ),
    "fewer rows than ranks": lambda size: DataLoader(Rows(2), size, shuffle=True),
}


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def two_epochs(name, size, shard):
    seed(7)
    loader = LOADERS[name](size)
    return [ids(shard(loader)) for _ in range(2)], draws(), len(shard(loader))


def scenarios(strategy):
    rank, results = strategy.rank, {}
    with our_warnings() as results["warnings"]:
        for name in LOADERS:
            results[name] = two_epochs(name, 2, strategy.shard)
        ids(strategy.shard(DataLoader(Rows(6))))

    seed(rank)
    results["unseeded"] = ids(strategy.shard(DataLoader(Rows(48), 4, shuffle=True))), draws()
    results["entropy"] = ids(strategy.shard(DataLoader(Rows(48), 4, sampler=Entropy(48))))
    peeked = LOADERS["workers"](2)
    next(iter(peeked))
    results["peeked"] = ids(strategy.shard(peeked))
    results["endless"] = ids(islice(strategy.shard(DataLoader(Rows(10), 2, sampler=Endless(10))), 400))
    once = strategy.shard(DataLoader(Rows(17), batch_sampler=Buckets(17)))
    results["buckets"] = [ids(once), ids(once), ids(strategy.shard(once))]
    results["new loaders"] = [ids(strategy.shard(DataLoader(Rows(18), batch_sampler=Buckets(18)))) for _ in range(2)]
    results["keys"] = ids(strategy.shard(DataLoader({key: ord(key) for key in "abcdef"}, sampler=list("fedcba"))))

    def own():
        return DistributedSampler(range(12), RANKS, rank, shuffle=False)

    with our_warnings() as results["left alone warnings"]:
        results["own"] = ids(strategy.shard(DataLoader(Rows(12), 2, sampler=own())))
        results["nested"] = ids(strategy.shard(DataLoader(Rows(12), batch_sampler=Reversing(own()))))
        results["served"] = ids(strategy.shard(Serving(DataLoader(Rows(12), 2, sampler=own()))))
    with our_warnings() as results["unreachable warnings"]:
        results["unreachable"] = ids(strategy.shard(Serving(DataLoader(Rows(4), 2))))
    with our_warnings() as results["uneven warnings"]:
        uneven = strategy.shard(DataLoader(Stream(range(100 * rank, 100 * rank + 8 - 2 * rank)), 2))
        results["uneven"] = [ids(uneven), ids(uneven)]
        sized = strategy.shard(DataLoader(range(100 * rank, 100 * rank + 4 + 2 * rank), 2, shuffle=True))
        results["uneven sized"] = len(sized), ids(sized)
    with our_warnings() as results["identical warnings"]:
        results["identical"] = ids(strategy.shard(DataLoader(Stream(range(4)), 2)))
    with pytest.raises(ConfigurationError) as refusal:
        strategy.shard(DataLoader(Rows(9), 1 + rank))
    results["refusal"] = str(refusal.value)

    for name, loader in {
        "evaluate 11": DataLoader(Rows(11), 2),
        "evaluate 2": DataLoader(Rows(2), 2),
        "evaluate buckets": DataLoader(Rows(7), batch_sampler=Buckets(7)),
        "evaluate streams": DataLoader(Stream(range(10 * rank, 10 * rank + 2 * rank))),
    }.items():
        results[name] = evaluate(strategy, loader, gather="buckets" not in name)
    return results


def evaluate(strategy, loader, *, gather):
    metrics = MetricCollection({"mean": MeanMetric(), "sum": SumMetric(), "all": CatMetric()})
    spearman, kept = SpearmanCorrCoef(), []
    for batch in strategy.shard(loader, train=False):
        if gather:
            strategy.all_gather(batch)
        metrics.update(batch.float())
        spearman(batch.float(), -batch.float())
        kept += [] if strategy.is_filler else batch.tolist()
    return kept, {name: value.tolist() for name, value in metrics.compute().items()}, float(spearman.compute())


@pytest.fixture(scope="module")
def ranks():
    results = on_ranks(RANKS, scenarios)
    return {name: [result[name] for result in results] for name in results[0]}


@pytest.mark.parametrize("name", LOADERS)
def test_steps_and_random_state_are_those_of_one_process_at_the_global_batch(ranks, name):
    epochs, later_draws, length = two_epochs(name, 2 * RANKS, lambda loader: loader)
    for epoch, batches in enumerate(epochs):
        found = steps([result[0][epoch] for result in ranks[name]])
        assert found[:-1] == batches[:-1]
        assert found[-1] == (batches[-1] * RANKS)[: len(batches[-1]) + -len(batches[-1]) % RANKS]
    assert [result[1:] for result in ranks[name]] == [(later_draws, length)] * RANKS


@pytest.mark.parametrize("name", LOADERS)
def test_one_device_reads_exactly_as_torch_does(name):
    (found,) = on_ranks(1, lambda strategy: two_epochs(name, 4, strategy.shard))
    assert found == two_epochs(name, 4, lambda loader: loader)


def test_ranks_follow_rank_zeros_order_and_keep_their_own_random_state(ranks):
    for rank, (_, later_draws) in enumerate(ranks["unseeded"]):
        seed(rank)
        batches = ids(DataLoader(Rows(48), 12, shuffle=True))
        assert later_draws == draws()
        assert (steps([result[0] for result in ranks["unseeded"]]) == batches) == (rank == 0)


def test_a_sampler_that_no_seed_reaches_still_gives_each_row_once(ranks):
    assert sorted(flat(steps(ranks["entropy"]))) == list(range(48))


def test_persistent_workers_that_were_started_before_do_not_keep_the_unsplit_sampler(ranks):
    assert sorted(flat(steps(ranks["peeked"]))) == list(range(21))


def test_an_endless_sampler_is_shared_piece_by_piece(ranks):
    assert flat(steps(ranks["endless"])) == list(islice(Endless(10), 2400))


def test_rows_need_not_be_numbered(ranks):
    assert flat(steps(ranks["keys"])) == [ord(key) for key in "fedcba"]


@pytest.mark.parametrize(("name", "rows", "epochs"), [("buckets", 17, 3), ("new loaders", 18, 2)])
def test_a_batch_sampler_keeps_its_batches_and_is_told_the_epoch(ranks, name, rows, epochs):
    sampler = Buckets(rows)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        assert flat(zip(*(result[epoch] for result in ranks[name]), strict=True)) == list(sampler)


def test_an_unshuffled_training_loader_warns_once(ranks):
    assert [["shuffle=False" in message for message in messages] for messages in ranks["warnings"]] == [[True], [], []]


def test_loaders_that_are_split_already_are_left_alone(ranks):
    for rank in range(RANKS):
        rows = list(DistributedSampler(range(12), RANKS, rank, shuffle=False))
        assert flat(ranks["own"][rank]) == flat(ranks["served"][rank]) == flat(ranks["nested"][rank])[::-1] == rows
    assert ranks["left alone warnings"][0] == []


def test_a_subclass_that_cannot_be_split_says_so(ranks):
    assert ranks["unreachable"] == [[[0, 1], [2, 3]]] * RANKS
    assert "Serving.__iter__ does not take its batches" in ranks["unreachable warnings"][0][0]


def test_uneven_training_data_ends_at_the_shortest_with_one_warning(ranks):
    for rank in range(RANKS):
        assert [flat(epoch) for epoch in ranks["uneven"][rank]] == [list(range(100 * rank, 100 * rank + 4))] * 2
        assert ranks["uneven sized"][rank][0] == len(ranks["uneven sized"][rank][1]) == 2
    (message,) = ranks["uneven warnings"][0]
    assert "rank 2 has the fewest" in message


def test_an_unsplit_stream_is_not_split_but_warned_about(ranks):
    assert ranks["identical"] == [[[0, 1], [2, 3]]] * RANKS
    (message,) = ranks["identical warnings"][0]
    assert "shard_streams=True" in message


def test_batch_sizes_that_differ_among_ranks_are_refused(ranks):
    assert all("batch_size=1 on rank 0 and 2 on rank 1" in message for message in ranks["refusal"])


@pytest.mark.parametrize(
    ("name", "rows"),
    [("11", range(11)), ("2", range(2)), ("buckets", range(7)), ("streams", [10, 11, 20, 21, 22, 23])],
)
def test_evaluation_counts_each_row_once(ranks, name, rows):
    rows, results = list(rows), ranks[f"evaluate {name}"]
    assert sorted(flat(kept for kept, _, _ in results)) == rows
    for _, metrics, spearman in results:
        assert sorted(metrics["all"]) == rows
        assert (metrics["sum"], metrics["mean"]) == pytest.approx((sum(rows), sum(rows) / len(rows)))
        assert spearman == pytest.approx(-1, abs=1e-4)


def opted_out(strategy):
    return [(batch.tolist(), strategy.is_filler) for batch in strategy.shard(DataLoader(Rows(3), 2), train=False)]


def test_exact_eval_false_pads():
    assert on_ranks(2, opted_out, exact_eval=False) == [[([0, 1], False)], [([2, 0], False)]]


def test_use_distributed_sampler_false_splits_nothing():
    assert on_ranks(2, opted_out, use_distributed_sampler=False) == [[([0, 1], False), ([2], False)]] * 2


class SplitByInit(Stream):
    @staticmethod
    def init(worker):
        info = torch.utils.data.get_worker_info()
        info.dataset.rows = info.dataset.rows[worker :: info.num_workers]


STREAMS = {
    "no workers": lambda size: DataLoader(Stream(range(23)), size),
    "workers that split": lambda size: DataLoader(Stream(range(23), by_worker=True), size, **WORKERS),
    "workers that do not": lambda size: DataLoader(Stream(range(23)), size, **WORKERS),
    "worker_init_fn": lambda size: DataLoader(SplitByInit(range(23)), size, worker_init_fn=SplitByInit.init, **WORKERS),
    "list": lambda size: list(torch.arange(23).split(size)),
}
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


def dealt_streams(strategy):
    results = {}
    for name, make in STREAMS.items():
        evaluated = strategy.shard(make(3), train=False)
        kept = [([] if strategy.is_filler else batch.tolist()) for batch in evaluated]
        results[name] = ids(strategy.shard(make(3))), kept
    with our_warnings() as results["warnings"]:
        ids(strategy.shard(DataLoader(Stream([strategy.rank, 5, 6, 7]))))
    return results


def test_shard_streams_deals_each_row_once_with_any_workers():
    results = on_ranks(2, dealt_streams, shard_streams=True)
    for name in STREAMS:
        trained = flat(steps([result[name][0] for result in results]))
        assert sorted(set(trained)) == list(range(23)), name
        assert len(trained) == 24 or name == "list", name
        assert sorted(flat(steps([result[name][1] for result in results]))) == list(range(23)), name
    for name in ("no workers", "workers that split"):
        assert steps([result[name][0] for result in results])[:-1] == ids(STREAMS[name](6))[:-1]
    (message,) = results[0]["warnings"]
    assert "begin with different rows" in message


def test_shard_says_what_is_wrong():
    with pytest.raises(ConfigurationError, match="outside a launch"):
        rankwise.connect(accelerator="cpu", devices=1).shard([])
    with pytest.raises(ConfigurationError, match="got 3, which is not iterable"):
        on_ranks(1, lambda strategy: strategy.shard(3))


def zipped_then_alone(strategy):
    first, second = (strategy.shard(DataLoader(Rows(3)), train=False) for _ in range(2))
    zipped = [strategy.is_filler for _ in zip(first, second, strict=True)]
    return zipped, [strategy.is_filler for _ in first]


def test_zipped_evaluation_loaders_leave_no_rank_a_filler_for_good():
    assert on_ranks(2, zipped_then_alone) == [([False, False],) * 2, ([False, True],) * 2]


def marks_alive_late_in_a_pass(strategy):
    for step, _ in enumerate(strategy.shard(DataLoader(Stream(range(strategy.rank, 400, 2))))):
        if step == 190:
            alive = sum(type(value) is LoaderCursor for value in gc.get_objects())
    return alive


def test_a_long_stream_does_not_keep_a_random_state_for_every_batch():
    assert max(on_ranks(2, marks_alive_late_in_a_pass)) < 20


class KeepsOneIterator(DataLoader):
    """As vision libraries write it, so that workers outlive the epoch."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.batches = cycle(super().__iter__())

    def __iter__(self):
        return islice(self.batches, len(self))


def read_and_resume_a_kept_iterator(strategy):
    def shard():
        return strategy.shard(KeepsOneIterator(Rows(6), sampler=DistributedSampler(Rows(6), shuffle=False)))

    batches = iter(shard())
    first = ids([next(batches)])
    strategy.feed.load_state_dict(strategy.feed.state_dict())
    strategy.feed._tracks.clear()
    return first + ids(shard())


def test_a_loader_that_is_split_already_loses_no_batch_to_being_looked_at():
    assert on_ranks(2, read_and_resume_a_kept_iterator) == [[[0], [2], [4]], [[1], [3], [5]]]
