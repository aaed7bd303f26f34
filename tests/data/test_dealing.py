from itertools import islice

from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.data.dealing import Deal, Tail

shapes = given(length=st.integers(0, 200), size=st.integers(1, 9), count=st.integers(1, 9))
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def dealt(rows, size, count, tail):
    """Each step's hands, in rank order."""
    by_rank = []
    for index in range(count):
        deal, pending = Deal(index=index, count=count, size=size, tail=tail), iter(rows)
        by_rank.append(list(deal.hands(lambda wanted, pending=pending: list(islice(pending, wanted)))))
        assert len(by_rank[-1]) == deal.steps(len(rows))
    return list(zip(*by_rank, strict=True))


def batched(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def real(step):
    return [row for hand in step if not hand.filler for row in hand.units]


@seeded
@shapes
def test_training_steps_are_one_processs_batches_padded_by_the_fewest_rows(length, size, count):
    rows = list(range(length))
    for step, batch in zip(dealt(rows, size, count, Tail.PAD), batched(rows, size * count), strict=True):
        assert real(step)[: len(batch)] == batch
        assert len(real(step)) - len(batch) == -len(batch) % count
        assert len({len(hand.units) for hand in step}) == 1
        assert step[0].used == len(batch)


@seeded
@shapes
def test_drop_last_drops_what_one_process_drops(length, size, count):
    rows = list(range(length))
    full = [batch for batch in batched(rows, size * count) if len(batch) == size * count]
    assert [real(step) for step in dealt(rows, size, count, Tail.DROP)] == full


@seeded
@shapes
def test_evaluation_counts_each_row_once_in_equal_shapes(length, size, count):
    rows = list(range(length))
    steps = dealt(rows, size, count, Tail.EXACT)
    assert [row for step in steps for row in real(step)] == rows
    assert all(len({len(hand.units) for hand in step}) == 1 for step in steps)
    assert sum(len(hand.units) for step in steps for hand in step if hand.filler) == -length % count


@seeded
@shapes
def test_whole_batches_are_those_of_one_process(length, size, count):
    rows = list(range(length))
    batches = batched(rows, size)
    for tail, expected in ((Tail.WHOLE, batches), (Tail.WHOLE_DROP, [one for one in batches if len(one) == size])):
        hands = [hand for step in dealt(rows, size, count, tail) for hand in step]
        assert [hand.units for hand in hands if not hand.filler] == expected
        assert all(hand.units for hand in hands)


def test_ready_made_batches_are_padded_with_the_smallest():
    (step,) = dealt([[0, 1, 2], [3]], 1, 3, Tail.PAD)
    assert [hand.units for hand in step] == [[[0, 1, 2]], [[3]], [[3]]]
