"""A loss that is a mean over tokens gives the update of one process with the whole batch."""

import pytest
from torch.utils.data import DataLoader

import rankwise
from tests.strategies import tokens
from tests.strategies.test_replicas import Pairs
from tests.strategies.tokens import CLIP, POISON, SKIP_EARLY, SKIP_LATE, Tagger, Task, assert_same, make_rows, sgd

IN_STEP = ["fsdp", "deepspeed_stage_2", "deepspeed_stage_3"]  # whose ranks meet in every backward pass
ENGINES = ["ddp", "ddp_sharded", "deepspeed_stage_1", *IN_STEP]


class ZeroStage0(rankwise.strategies.DeepSpeed):
    def __init__(self):
        super().__init__(stage=0)


def hard_rows(skip):
    """Two ranks, two rows a batch, two batches a step: a step is 8 rows, and rank 1 has 2, 3, 6 and 7 of them."""
    empty = [2, 3, *range(8, 12), *range(16, 24), *range(28, 32)]  # a rank, the first batches, a step, the last batches
    fates = dict.fromkeys((38, 39), POISON) | dict.fromkeys((32, 33, 46, 47, *range(48, 56)), skip)
    return make_rows(60, empty=empty, fates=fates)


def accumulating_loop(strategy, rows, batch_size=2, scale=1):
    model, optimizer = strategy.setup(Tagger, sgd)
    batches = strategy.shard(DataLoader(rows, batch_size))
    for index, batch in enumerate(batches, 1):
        is_last = index % 2 == 0 or index == len(batches)
        with strategy.accumulate(not is_last):
            if (batch["fate"] == SKIP_EARLY).any():
                strategy.backward(None)
            else:
                loss, count = tokens.mean_over_tokens(model, batch)
                strategy.backward(loss, mean_over=0 if (batch["fate"] == SKIP_LATE).any() else count * scale)
        if is_last:
            strategy.step(optimizer, clip_norm=CLIP)
    return model.state_dict()


@pytest.mark.parametrize("strategy", [*ENGINES, ZeroStage0(), rankwise.Strategy()], ids=str)
def test_a_plain_loop_weighs_ranks_and_batches_and_skips_the_empty(strategy):
    rows = hard_rows(SKIP_LATE if strategy in IN_STEP else SKIP_EARLY)

    assert_same(tokens.launch(accumulating_loop, rows, strategy=strategy), tokens.one_process(rows, 8))


@pytest.mark.parametrize("strategy", ENGINES)
def test_the_trainer_does_the_same_with_none(strategy):
    rows, task = hard_rows(POISON if strategy in IN_STEP else SKIP_EARLY), Task()
    trainer = tokens.fit(task, rows, 2, strategy, accumulate_grad_batches=2)

    assert_same(task.state_dict(), tokens.one_process(rows, 8))
    assert trainer.global_step == 8


def test_one_device_weighs_its_batches():
    rows, task = hard_rows(SKIP_LATE), Task()
    tokens.fit(task, rows, 2, "auto", devices=1, accumulate_grad_batches=4)

    assert_same(task.state_dict(), tokens.one_process(rows, 8))


def test_ranks_that_read_the_same_rows_count_them_once():
    rows = make_rows(12, empty=[2, 3])

    assert_same(tokens.launch(accumulating_loop, rows, strategy=Pairs(), devices=4), tokens.one_process(rows, 8))
