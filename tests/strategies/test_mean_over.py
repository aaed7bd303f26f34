"""A loss that is a mean over tokens gives the update of one process with the whole batch."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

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


@pytest.mark.parametrize("strategy", ["ddp", *IN_STEP])
def test_the_trainer_does_the_same_with_none(strategy):
    rows, task = hard_rows(SKIP_LATE if strategy in IN_STEP else SKIP_EARLY), Task()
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


class Constant(Task):
    """A batch without labels gives a zero that touches no parameter."""

    def __init__(self, runs_model):
        super().__init__(tokens.mean_over_rows, counted=False)
        self.runs_model = runs_model

    def training_step(self, batch):
        if (batch["labels"] != -100).any():
            return super().training_step(batch)
        if self.runs_model:
            self.model(batch["x"])
        return torch.zeros((), requires_grad=True)


def zero_without_labels(model, batch):
    errors = (model(batch["x"]) - 1).square().mean((1, 2))
    return (errors * (batch["labels"] != -100).any(1)).mean(), (batch["labels"] != -100).any()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_3"])
def test_a_constant_loss_counts_with_no_gradient(strategy):
    rows, task = make_rows(16, empty=[2, 3, 4, 5, 8, 9, 10, 11]), Constant(runs_model=strategy in IN_STEP)
    tokens.fit(task, rows, 2, strategy)

    assert_same(task.state_dict(), tokens.one_process(rows, 4, zero_without_labels))


def test_a_rank_cannot_sit_out_a_backward_that_communicates():
    with pytest.raises(rankwise.ConfigurationError, match=r"On ranks \[1\] there is no loss.* mean_over=0"):
        tokens.fit(Task(), make_rows(4, fates={2: SKIP_EARLY}), 2, "deepspeed_stage_2")


def test_none_beside_plain_losses_leaves_the_mean_of_the_others():
    rows = make_rows(12, fates=dict.fromkeys((2, 3, 4, 5, 6, 7), SKIP_EARLY))
    task = Task(tokens.mean_over_rows, counted=False)
    tokens.fit(task, rows, 2)

    assert_same(task.state_dict(), tokens.one_process(rows, 4, tokens.mean_over_rows))


def float16_loop(strategy, rows):
    strategy.scaler.load_state_dict(strategy.scaler.state_dict() | {"scale": 4096.0})
    model, optimizer = strategy.setup(Tagger, sgd)
    for index, batch in enumerate(strategy.shard(DataLoader(rows, 2))):
        with strategy.accumulate(index % 2 == 0):
            loss, count = tokens.mean_over_tokens(model, batch)
            strategy.backward(loss, mean_over=count * (1, 10**9, 10**9, 1)[index])
        if index % 2:
            strategy.step(optimizer, clip_norm=CLIP)
    return model.state_dict()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_counts_of_any_size_neither_overflow_float16_nor_starve_it(strategy):
    rows = make_rows(16)
    weights = tokens.launch(float16_loop, rows, strategy=strategy, precision="16-mixed")

    assert_same(weights, tokens.one_process(rows[4:12], 4), tolerance=1e-3)


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), lr=0.5, max_iter=3, line_search_fn="strong_wolfe")


def lbfgs_loop(strategy, rows):
    model, optimizer = strategy.setup(Tagger, lbfgs)
    (batch,) = strategy.shard(DataLoader(rows, len(rows) // strategy.world_size))

    def closure():
        optimizer.zero_grad()
        loss, count = tokens.mean_over_tokens(model, batch)
        strategy.backward(loss, mean_over=count)
        return loss

    strategy.step(optimizer, closure)
    return model.state_dict()


def test_lbfgs_steers_by_the_mean_over_all_tokens():
    rows, model = make_rows(6, empty=[0, 1]), Tagger()

    def closure():
        model.zero_grad()
        (loss := tokens.mean_over_tokens(model, default_collate(rows))[0]).backward()
        return loss

    lbfgs(model).step(closure)
    assert_same(tokens.launch(lbfgs_loop, rows, devices=3), model.state_dict(), tolerance=1e-4)


class Manual(Task):
    automatic_optimization = False

    def training_step(self, batch, index):
        loss, count = tokens.mean_over_tokens(self.model, batch)
        self.manual_backward(loss, mean_over=count)
        if index == 0:
            self.optimizers().zero_grad()  # this batch is given up
        elif index % 2 == 0:
            self.clip_gradients(self.optimizers(), CLIP)
            self.optimizers().step()
            self.optimizers().zero_grad()


def test_manual_backward_takes_the_count():
    rows, task = make_rows(20, empty=[6, 7]), Manual()
    tokens.fit(task, rows, 2, gradient_clip_val=None)

    assert_same(task.state_dict(), tokens.one_process(rows[4:], 8))


class Joined(Task):
    def training_step_end(self, outputs):
        return outputs


def cross_entropy(model, batch):
    loss = torch.nn.functional.cross_entropy(model(batch["x"]).transpose(1, 2), batch["labels"])
    return loss, int((batch["labels"] != -100).sum())


@pytest.mark.parametrize("kind", [Task, Joined])
def test_ranks_that_split_a_batch_count_their_own_rows(kind):
    rows, task = make_rows(10, empty=[2]), kind(cross_entropy)  # the last batch leaves a rank without a row
    tokens.fit(task, rows, 4, "dp", devices=3, accumulate_grad_batches=3)

    assert_same(task.state_dict(), tokens.one_process(rows, 12))


def mistakes(strategy):
    """Each mistake's message, and the warnings, on this rank."""
    model, optimizer = strategy.setup(Tagger, sgd)
    messages = []
    on_one_rank = 3 if strategy.rank else None
    for counts in ([-1], [torch.ones(2)], [float("nan")], ["3"], [on_one_rank], [3, None], [None, 3]):
        optimizer.zero_grad()
        with pytest.raises(rankwise.ConfigurationError) as refusal:
            for count in counts:
                strategy.backward(model(torch.ones(3)).sum(), mean_over=count)
        messages.append(str(refusal.value))
    optimizer.zero_grad()
    heard = []
    for rows, counted in ((make_rows(1) * 8, False), (make_rows(8), True), (make_rows(8), False)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for batch in strategy.shard(DataLoader(rows, 2)):
                loss, count = tokens.mean_over_tokens(model, batch)
                strategy.backward(loss, mean_over=count if counted else None)
                strategy.step(optimizer)
        heard.append([str(each.message) for each in caught if "-100" in str(each.message)])
    return messages, heard


def test_bad_counts_are_refused_and_missing_ones_are_pointed_out():
    messages, (equal, counted, unequal) = tokens.launch(mistakes)

    expected = [
        "is -1,",
        "shape (2,)",
        "is nan,",
        "is '3',",
        "on ranks [1] and not on ranks [0]",
        *["not for others"] * 2,
    ]
    assert [part in message for part, message in zip(expected, messages, strict=True)] == [True] * 7
    assert (equal, counted, len(unequal)) == ([], [], 1)
    assert "strategy.backward(loss, mean_over=n)" in unequal[0]


def test_the_trainer_points_out_unequal_batches_of_one_step():
    with pytest.warns(UserWarning, match='return {"loss": loss, "mean_over": n}') as heard:
        tokens.fit(Task(counted=False), make_rows(12), 2, "auto", devices=1, accumulate_grad_batches=2)

    assert sum("-100" in str(each.message) for each in heard) == 1


class Logging(Task):
    def training_step(self, batch):
        outputs = super().training_step(batch)
        self.log("step", outputs["loss"], mean_over=outputs["mean_over"])
        return outputs

    def validation_step(self, batch):
        loss, count = tokens.mean_over_tokens(self.model, batch)
        self.log_dict({"loss": loss}, mean_over=count)
        self.log("by_batch_size", loss, batch_size=count, sync_dist=True)

    def on_validation_epoch_end(self):
        self.log("perplexity", self.trainer.callback_metrics["loss"].exp())


def test_logged_means_are_over_all_tokens():
    rows, task = make_rows(11, empty=[4, 5]), Logging()
    metrics = tokens.fit(task, rows[:4], 2, validation=DataLoader(rows, 2)).callback_metrics

    loss = tokens.mean_over_tokens(task.model, default_collate(rows))[0].detach()
    first = tokens.mean_over_tokens(Tagger(), default_collate(rows[:4]))[0].detach()
    torch.testing.assert_close(
        dict(metrics), {"step": first, "loss": loss, "by_batch_size": loss, "perplexity": loss.exp()}
    )
    assert "log" not in vars(task)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {
        "vocab_size": 4,
        "n_positions": 6,
        "n_embd": 8,
        "n_layer": 1,
        "n_head": 2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    return GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))


def next_token_loss(model, batch):
    labels = batch["labels"]
    return model(input_ids=labels.clamp(min=0), labels=labels).loss, (labels[:, 1:] != -100).sum()


def test_a_causal_language_model_on_padded_labels():
    rows, task = make_rows(16, empty=[2, 3]), Task(next_token_loss)
    task.model = gpt2()
    tokens.fit(task, rows, 2, accumulate_grad_batches=2)

    assert_same(task.state_dict(), tokens.one_process(rows, 8, next_token_loss, model=gpt2()), tolerance=1e-5)
