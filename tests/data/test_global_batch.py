"""``global_batch_size`` gives the same steps on any number of ranks."""

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

import rankwise
from rankwise.data.splitting import GlobalBatchSplit, Tail
from tests.strategies import tokens
from tests.strategies.tokens import CLIP, SKIP_EARLY, Tagger, Task, assert_same, make_rows, mean_over_rows, sgd

ROWS = make_rows(23)  # steps of 7 rows, and a last one with fewer than three ranks
DECAY = 0.8


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


@pytest.mark.parametrize("rows", [1, 2, 7, 12])
def test_each_step_holds_its_rows_once_in_batches_that_fit(rows):
    for ranks in (1, 2, 3, 5):
        for size in (1, 2, 4):
            splits = [GlobalBatchSplit(index=r, count=ranks, size=size, tail=Tail.PAD, rows=rows) for r in range(ranks)]
            dealt = [list(split.batches(taking(range(23)))) for split in splits]
            steps = [[]]
            for together in zip(*dealt, strict=True):
                assert all(0 < len(batch.units) <= size for batch in together)
                steps[-1] += [unit for batch in together if not batch.filler for unit in batch.units]
                steps += [[]] * together[0].micro_batch.is_last
            assert steps[:-1] == [list(range(start, min(start + rows, 23))) for start in range(0, 23, rows)]
            assert len(dealt[0]) == splits[0].steps(23)


def taking(units):
    left = list(units)
    return lambda count: [left.pop(0) for _ in left[:count]]


def loop(strategy, data=ROWS, *, counted=False, save_after=None, load=False):
    model, optimizer = strategy.setup(Tagger, sgd)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, DECAY)
    if load:
        strategy.load("saved.ckpt", model=model, optimizer=optimizer, scheduler=scheduler)
    for index, batch in enumerate(strategy.shard(DataLoader(data, 2)), 1):
        loss, count = (tokens.mean_over_tokens if counted else mean_over_rows)(model, batch)
        strategy.backward(loss, mean_over=count if counted else None)
        strategy.step(optimizer, clip_norm=CLIP)
        if not strategy.is_accumulating:
            scheduler.step()
        if index == save_after:
            strategy.save("saved.ckpt", model=model, optimizer=optimizer, scheduler=scheduler)
    return model.state_dict()


def both_losses(strategy):
    by_rows = loop(strategy)
    strategy.detach()
    return by_rows, loop(strategy, counted=True)


@pytest.mark.parametrize(
    ("strategy", "devices", "rows"),
    [("auto", 1, 7), ("ddp", 3, 7), ("fsdp", 3, 2), ("deepspeed_stage_3", 2, 11), ("dp", 3, 7)],
)
def test_a_plain_loop_needs_no_change(strategy, devices, rows):
    by_rows, by_tokens = tokens.launch(both_losses, strategy=strategy, devices=devices, global_batch_size=rows)

    assert_same(by_rows, tokens.one_process(ROWS, rows, mean_over_rows, decay=DECAY))
    assert_same(by_tokens, tokens.one_process(ROWS, rows, decay=DECAY))


def saving(strategy, data):
    return loop(strategy, data, save_after=3)


def resuming(strategy, data):
    return loop(strategy, data, load=True)


@pytest.mark.parametrize(("data", "before", "after"), [(ROWS, 3, 1), (Stream(), 1, 2)], ids=["rows", "stream"])
def test_a_plain_loop_resumes_on_other_ranks_from_inside_a_step(data, before, after):
    flags = {"strategy": "auto", "global_batch_size": 7, "shard_streams": True}
    expected = tokens.one_process(ROWS, 7, mean_over_rows, decay=DECAY)

    assert_same(tokens.launch(saving, data, devices=before, **flags), expected)
    assert_same(tokens.launch(resuming, data, devices=after, **flags), expected)


class Watched(Task):
    def __init__(self, **options):
        super().__init__(decay=DECAY, **options)

    def training_step(self, batch):
        self.log("row", batch["index"].float().mean(), on_step=False, on_epoch=True, sync_dist=True)
        self.log("estimated", float(self.trainer.estimated_stepping_batches))
        return super().training_step(batch)

    def validation_step(self, batch):
        self.log(f"validated_at_{self.global_step}", float(not self.trainer.strategy.is_filler))


def validations(trainer):
    return sorted(int(name.rpartition("_")[2]) for name in trainer.callback_metrics if name.startswith("validated_at"))


@pytest.mark.parametrize(
    ("strategy", "devices", "counted"), [("auto", 1, False), ("deepspeed_stage_2", 2, True), ("ddp", 3, False)]
)
def test_the_trainer_counts_the_same_steps(strategy, devices, counted):
    loss_of = tokens.mean_over_tokens if counted else mean_over_rows
    task = Watched(loss_of=loss_of, counted=counted)
    flags = {"global_batch_size": 7, "max_epochs": 2, "val_check_interval": 3, "check_val_every_n_epoch": None}
    trainer = tokens.fit(task, ROWS, 2, strategy, devices, validation=DataLoader(ROWS[:3]), **flags)

    assert_same(task.state_dict(), tokens.one_process(ROWS, 7, loss_of, epochs=2, decay=DECAY))
    assert (trainer.global_step, trainer.callback_metrics["estimated"], validations(trainer)) == (8, 8, [3, 6])
    assert trainer.callback_metrics["row"] == pytest.approx(11)


def test_the_trainer_resumes_mid_epoch_on_fewer_ranks():
    rows = make_rows(23)
    flags = {"global_batch_size": 7, "max_epochs": 2}

    def fit(devices, **more):
        task = Task(mean_over_rows, counted=False, decay=DECAY)
        loader = DataLoader(rows, 2, shuffle=True, generator=torch.Generator().manual_seed(3))
        tokens.fit(task, loader, 2, "auto", devices, **flags, **more)
        return {name.removeprefix("model."): value for name, value in task.state_dict().items()}

    saver = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    unbroken = fit(3, callbacks=[saver], enable_checkpointing=True)

    assert_same(fit(1), unbroken)
    assert_same(fit(2, ckpt_path="step=2.ckpt"), unbroken)
    assert_same(fit(1, ckpt_path="step=6.ckpt"), unbroken)
    flags["global_batch_size"] = 4
    with pytest.raises(rankwise.ConfigurationError, match="steps of another size"):
        fit(1, ckpt_path="step=2.ckpt")


def test_a_skipped_batch_leaves_a_mean_over_the_other_rows():
    rows, task = make_rows(16, fates=dict.fromkeys((2, 3, 14, 15), SKIP_EARLY)), Task(mean_over_rows, counted=False)
    tokens.fit(task, rows, 2, global_batch_size=8)

    assert_same(task.state_dict(), tokens.one_process(rows, 8, mean_over_rows))


@pytest.mark.parametrize(
    ("flags", "steps", "validated"),
    [
        ({"limit_train_batches": 3, "val_check_interval": 0.7}, 3, [2]),
        ({"limit_train_batches": 0.6}, 2, [2]),
        ({"max_steps": 3, "val_check_interval": 2, "accumulate_grad_batches": 4}, 3, [2]),
    ],
)
def test_flags_that_count_batches_count_steps(flags, steps, validated):
    task = Watched()
    trainer = tokens.fit(task, ROWS, 2, "auto", 1, validation=DataLoader(ROWS[:1]), global_batch_size=7, **flags)

    assert_same(task.state_dict(), tokens.one_process(ROWS[: 7 * steps], 7, decay=DECAY))
    assert (trainer.estimated_stepping_batches, validations(trainer)) == (steps, validated)


@pytest.mark.parametrize(
    ("loader", "flags", "message"),
    [
        (DataLoader(ROWS, 2), {"accumulate_grad_batches": 3}, "takes 4 batch.* contradicts accumulate_grad_batches=3"),
        (DataLoader(ROWS, 2), {"callbacks": [pl.callbacks.GradientAccumulationScheduler({0: 2})]}, "contradicts"),
        (DataLoader(ROWS, 2), {"use_distributed_sampler": False}, "leaves loaders alone"),
        (DataLoader(ROWS, batch_sampler=[[0, 1], [2]]), {}, "its own batch sampler"),
        (DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS, 1, 0)), {}, "by rank already"),
        (DataLoader(Stream(), 2), {}, "shard_streams=True"),
        (DataLoader(ROWS, 2), {"global_batch_size": 0}, "global_batch_size=0 is not a count"),
    ],
)
def test_the_trainer_says_what_stands_in_the_way(loader, flags, message):
    with pytest.raises(rankwise.ConfigurationError, match=message):
        tokens.fit(Task(), loader, 2, "auto", 1, **{"global_batch_size": 7} | flags)


def mistaken_loop(strategy, mistake):
    model, optimizer = strategy.setup(Tagger, sgd)
    batches = strategy.shard(DataLoader(ROWS, batch_sampler=BatchSampler(range(23), 2, False)))
    for batch in list(batches) if mistake == "outside a training batch" else batches:
        loss = mean_over_rows(model, batch)[0]
        if mistake == "were zeroed":
            optimizer.zero_grad()
        loss.backward() if mistake == "has not weighed" else strategy.backward(loss)
        if mistake != "Step after every batch":
            strategy.step(optimizer)
        if mistake == "learning rate changed":
            optimizer.param_groups[0]["lr"] /= 2


@pytest.mark.parametrize(
    "mistake",
    ["outside a training batch", "were zeroed", "has not weighed", "Step after every batch", "learning rate changed"],
)
def test_a_plain_loop_that_would_depend_on_the_ranks_is_stopped(mistake):
    with pytest.raises(rankwise.ConfigurationError, match=mistake):
        tokens.launch(mistaken_loop, mistake, strategy="auto", devices=1, global_batch_size=7)
