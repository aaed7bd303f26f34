from itertools import islice

from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.data.splitting import BatchSplit, Tail

shapes = given(length=st.integers(0, 200), size=st.integers(1, 9), count=st.integers(1, 9))
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def split_rows(rows, size, count, tail):
    """Each step's batches, in rank order."""
    by_rank = []
    for index in range(count):
        batch_split, pending = BatchSplit(index=index, count=count, size=size, tail=tail), iter(rows)
        by_rank.append(list(batch_split.batches(lambda wanted, pending=pending: list(islice(pending, wanted)))))
        assert len(by_rank[-1]) == batch_split.steps(len(rows))
    return list(zip(*by_rank, strict=True))


def batched(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def real(step):
    return [row for rank_batch in step if not rank_batch.filler for row in rank_batch.units]


@seeded
@shapes
def test_training_steps_are_one_processs_batches_padded_by_the_fewest_rows(length, size, count):
    rows = list(range(length))
    for step, batch in zip(split_rows(rows, size, count, Tail.PAD), batched(rows, size * count), strict=True):
        assert real(step)[: len(batch)] == batch
        assert len(real(step)) - len(batch) == -len(batch) % count
        assert len({len(rank_batch.units) for rank_batch in step}) == 1
        assert step[0].used == len(batch)


@seeded
@shapes
def test_drop_last_drops_what_one_process_drops(length, size, count):
    rows = list(range(length))
    full = [batch for batch in batched(rows, size * count) if len(batch) == size * count]
    assert [real(step) for step in split_rows(rows, size, count, Tail.DROP)] == full


@seeded
@shapes
def test_evaluation_counts_each_row_once_in_equal_shapes(length, size, count):
    rows = list(range(length))
    steps = split_rows(rows, size, count, Tail.EXACT)
    assert [row for step in steps for row in real(step)] == rows
    assert all(len({len(rank_batch.units) for rank_batch in step}) == 1 for step in steps)
    assert all(len(rank_batch.units) <= size for step in steps for rank_batch in step)
    with_fillers = [step for step in steps if any(rank_batch.filler for rank_batch in step)]
    assert with_fillers == (steps[-1:] if length % count else [])
    assert all(len(real(step)) in (length % count, count + 1) for step in with_fillers)


def test_evaluation_makes_no_batch_of_one_row_where_the_last_step_has_rows_to_spare():
    def sizes(length, count):
        return [[len(real([each])) for each in step] for step in split_rows(range(length), 8, count, Tail.EXACT)]

    assert sizes(23, 2) == [[8, 8], [2, 2], [3, 0]]
    assert sizes(14, 3) == [[4, 4, 4], [2, 0, 0]]
    assert sizes(3, 2) == [[1, 1], [1, 0]]  # no rank is left without rows for its sake


@seeded
@shapes
def test_whole_batches_are_those_of_one_process(length, size, count):
    rows = list(range(length))
    batches = batched(rows, size)
    for tail, expected in ((Tail.WHOLE, batches), (Tail.WHOLE_DROP, [one for one in batches if len(one) == size])):
        rank_batches = [rank_batch for step in split_rows(rows, size, count, tail) for rank_batch in step]
        assert [rank_batch.units for rank_batch in rank_batches if not rank_batch.filler] == expected
        assert all(rank_batch.units for rank_batch in rank_batches)


def test_ready_made_batches_are_padded_with_the_smallest():
    (step,) = split_rows([[0, 1, 2], [3]], 1, 3, Tail.PAD)
    assert [rank_batch.units for rank_batch in step] == [[[0, 1, 2]], [[3]], [[3]]]
