"""Each of auto_fit's plans reaches the weights of one process, and none is taken that would not."""

import re

import pytest
import torch
from torch import nn

import rankwise
from rankwise.strategies import FSDP
from tests.estimation import problem
from tests.flags import QUIET, TWO_RANKS

FLAGS = TWO_RANKS | {"strategy": "auto_fit"}
RECOMPUTED = "fsdp with activation checkpointing"
IN_PARTS = f"{RECOMPUTED} and micro-batches of"
BEFORE = {"fsdp": "ddp", RECOMPUTED: "fsdp", IN_PARTS: FSDP(activation_checkpointing_policy=True)}


def estimate(**flags):
    arguments = (problem.make_model, problem.make_optimizer, next(iter(problem.make_loader())), problem.loss_of)
    return rankwise.estimate(*arguments, **{"accelerator": "cpu", "devices": 2, "verbose": False} | flags)


def limit_for(plan):
    """Just too little for the next cheaper plan."""
    if plan not in BEFORE:
        return "1GiB"
    (usage,) = estimate(strategy=BEFORE[plan]).strategies.values()
    return usage.peak - 4096


def chosen(plan):
    return re.sub(r"auto_fit chose | \d rows?", "", plan.reasons["strategy"])


@pytest.mark.parametrize(
    "plan", [*(pytest.param(each, marks=pytest.mark.optional) for each in ("fsdp", RECOMPUTED)), IN_PARTS]
)
def test_a_plain_loop_reaches_the_weights_of_one_process(plan):
    strategy = rankwise.connect(**FLAGS, memory_limit=limit_for(plan))

    weights = strategy.launch(problem.loop)

    assert chosen(strategy.plan) == plan
    assert re.search("ddp needs .* too much", strategy.plan.describe())
    torch.testing.assert_close(weights, problem.in_one_process(8), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("plan", "accumulation"), [("ddp", 1), (IN_PARTS, 2)])
def test_a_trainer_reaches_the_weights_of_one_process(plan, accumulation):
    task, flags = problem.Task(), FLAGS | QUIET | {"memory_limit": limit_for(plan)}
    trainer = rankwise.Trainer(**flags, max_epochs=1, accumulate_grad_batches=accumulation)

    if accumulation == 1:  # which leaves the choice open
        trainer.validate(task, problem.make_loader(rows=4), verbose=False)
    trainer.fit(task, problem.make_loader(), problem.make_loader(rows=4))

    assert chosen(trainer.strategy.plan) == plan
    assert trainer.global_step == 2 // accumulation
    torch.testing.assert_close(task.model.state_dict(), problem.in_one_process(8 * accumulation), rtol=0, atol=1e-6)


def test_the_error_names_the_fewest_devices_that_would_do():
    def refusal(devices):
        return estimate(strategy="auto_fit", devices=devices, memory="9MiB").auto_fit_error

    enough = int(re.search(r"would fit on (\d+) devices", refusal(2))[1])

    assert refusal(enough) is None and refusal(enough - 1) is not None


def test_on_gpus_offload_comes_last():
    choice = estimate(strategy="auto_fit", accelerator="gpu", memory="11MiB").auto_fit

    assert choice.strategy == "fsdp_cpu_offload"
    assert [line.rpartition(": ")[2] for line in choice.reasons if "needs" in line][:4] == ["too much"] * 4


def small_loop(strategy, kind):
    def make_model():
        return nn.Sequential(nn.Linear(3, 64), nn.BatchNorm1d(problem.TOKENS) if kind == "statistics" else nn.Tanh())

    model, optimizer = strategy.setup(make_model, problem.make_optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    for inputs, _ in strategy.shard(problem.make_loader()):
        outputs = model(inputs).flatten(1)
        losses = outputs @ outputs.T if kind == "compares" else outputs
        loss = losses.sum() if kind == "sum" else losses.mean()
        loss.backward() if kind == "backward" else strategy.backward(loss)
        optimizer.step() if kind == "optimizer.step" else strategy.step(optimizer)
        if kind == "scheduler":
            scheduler.step()


@pytest.mark.parametrize("kind", ["statistics", "compares", "sum", "scheduler", "backward", "optimizer.step"])
def test_batches_are_not_divided_where_the_result_would_change(kind):
    with pytest.raises(rankwise.ConfigurationError, match=f"no smaller batches: .*{kind}"):
        rankwise.connect(**FLAGS, memory_limit="100KiB").launch(small_loop, kind)


LOSSES = {
    "mean and a penalty": lambda x, labels, weight: 0.5 * x.mean() + weight.norm() + 1e-3 * weight.square().sum(),
    "mean of each row's sum": lambda x, labels, weight: x.sum((1, 2)).mean(),
    "sum over the number of rows": lambda x, labels, weight: x.square().sum() / len(x),
    "one label a row ignored": lambda x, labels, weight: cross_entropy(x, labels.masked_fill(labels == 0, -100)),
    "padding ignored": lambda x, labels, weight: cross_entropy(x, labels.masked_fill(labels < 2, -100)),
    "ignore_index": lambda x, labels, weight: cross_entropy(x, labels, ignore_index=1),
    "class weights": lambda x, labels, weight: cross_entropy(x, labels, weight=torch.arange(3.0)),
    "masked mean": lambda x, labels, weight: (x[..., 0] * (labels > 0)).sum() / (labels > 0).sum(),
    "root of a mean": lambda x, labels, weight: x.square().mean().sqrt(),
    "sum beside a mean": lambda x, labels, weight: x.mean() - 0.5 * x.square().sum(),
    "sum over a constant": lambda x, labels, weight: x.square().sum() / 4,
}


def cross_entropy(scores, labels, **options):
    return nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten(), **options)


@pytest.mark.parametrize("name", LOSSES)
def test_only_a_mean_over_rows_is_taken_in_parts(name):
    def loss(model, batch):
        return LOSSES[name](model(batch[0]), batch[1].long(), next(model.parameters()))

    batch = torch.ones(4, 3, 512), torch.arange(3.0).repeat(4, 1)
    flags = {"strategy": "auto_fit", "accelerator": "cpu", "devices": 2, "memory": "1KiB", "verbose": False}

    error = rankwise.estimate(lambda: nn.Linear(512, 3), problem.make_optimizer, batch, loss, **flags).auto_fit_error

    assert ("micro-batches of 1 row" if name in list(LOSSES)[:4] else "the loss is not a mean over rows") in error


def test_a_step_of_the_loops_own_between_micro_batches_is_refused():
    strategy = rankwise.connect(accelerator="cpu", devices=1, global_batch_size=8)

    with pytest.raises(rankwise.ConfigurationError, match=r"optimizer.step\(\) was called after 1 of the 2 batches"):
        strategy.launch(small_loop, "optimizer.step")


def test_options_that_would_have_no_effect_are_refused():
    with pytest.raises(rankwise.ConfigurationError, match="Use 'auto_fit'"):
        rankwise.connect(strategy="ddp", memory_limit="1GiB")
    with pytest.raises(rankwise.ConfigurationError, match="global_batch_size, which is not set"):
        rankwise.connect(micro_batch_size=1)
