"""The Estimator's order of rows, which needs no Spark."""

import tracemalloc
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader

import rankwise
from rankwise.spark.gpus import visible_name
from rankwise.spark.order import CURSORS, ChunkOrder


@pytest.mark.parametrize("sizes", [[1], [5, 1, 40, 3], [7] * 50])
@pytest.mark.parametrize("rows_per_step", [1, 3, 16, 37, 1000])
def test_each_epoch_has_every_row_once_in_an_order_of_its_own(sizes, rows_per_step):
    order = ChunkOrder(sizes, rows_per_step=rows_per_step, seed=3)
    first = list(order)
    order.set_epoch(1)
    second = list(order)
    order.set_epoch(0)

    assert sorted(first) == sorted(second) == list(range(sum(sizes))) and len(order) == sum(sizes)
    assert list(order) == first
    assert first != second or sizes == [1]


def test_a_step_mixes_many_chunks_and_a_rank_reads_only_its_part_of_them():
    steps = np.array(list(ChunkOrder([100] * 320, rows_per_step=64, seed=0))).reshape(-1, 64) // 100

    assert min(len(set(step)) for step in steps) == CURSORS
    assert [len(np.unique(part)) for part in np.split(steps, 4, axis=1)] == [80] * 4


def bytes_for_first_batches(strategy):
    rows = 5_000_000
    loader = DataLoader(range(rows), 8, sampler=ChunkOrder([10_000] * (rows // 10_000), rows_per_step=16, seed=0))
    batches = strategy.shard(loader)
    tracemalloc.start()
    own = [batch.tolist() for batch in islice(batches, 3)]
    return tracemalloc.get_traced_memory()[1], strategy.gather_objects(own), list(islice(loader.sampler, 48))


def test_ranks_split_the_order_without_holding_it():
    strategy = rankwise.connect(accelerator="cpu", devices=2, launcher="spawn")
    peak, batches, order = strategy.launch(bytes_for_first_batches)

    assert [row for step in zip(*batches, strict=True) for batch in step for row in batch] == order
    assert peak < 5_000_000  # one byte a row


@pytest.mark.parametrize(
    ("address", "visible", "name"),
    [("3", None, "3"), ("3", ["2", "3"], "3"), ("1", ["4", "6"], "6"), ("GPU-a1", ["0"], "GPU-a1")],
)
def test_an_address_names_a_gpu_or_counts_the_visible_ones(address, visible, name):
    assert visible_name(address, visible) == name
