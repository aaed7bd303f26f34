"""What real models and optimizers do. Each function trains, and returns what must equal one process's result."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from rankwise.testing import kind_models
from rankwise.testing.kind_problem import RATE, Block, Loop, Net, Weights, sgd, squared_error, weights_of


def edit_weights(loop: Loop) -> Weights:
    model, optimizer = loop.strategy.setup(Net, sgd)
    average = None

    def clamp_and_average() -> None:
        nonlocal average
        with loop.strategy.whole_weights(), torch.no_grad():
            model.blocks[0].layer.weight.clamp_(-0.05, 0.05)
            model.head.load_state_dict(model.head.state_dict() | {"bias": torch.ones(1)})
            average = average or AveragedModel(copy.deepcopy(model))
            average.update_parameters(model)

    loop.epoch(model, optimizer, clamp_and_average)
    assert average is not None
    return weights_of(model, average)


def distil(loop: Loop) -> Weights:
    student, optimizer = loop.strategy.setup(Net, sgd)
    teacher, _ = loop.strategy.setup(lambda: Net(seed=20).requires_grad_(False))
    for batch in loop.batches():
        loop.strategy.backward(squared_error(student(batch), teacher(batch)))
        loop.strategy.step(optimizer)
    return weights_of(student, teacher)


def train_two(loop: Loop) -> Weights:
    (first, for_first), (second, for_second) = (loop.strategy.setup(partial(Net, seed), sgd) for seed in (0, 20))
    for batch in loop.batches():
        loop.strategy.backward(squared_error(first(batch) + second(batch), batch[1]))
        loop.strategy.step(for_first)
        loop.strategy.step(for_second)
    return weights_of(first, second)


def average_over_tokens(loop: Loop) -> Weights:
    model, optimizer = loop.strategy.setup(Net, sgd)
    for batch in loop.batches():
        tokens = 1 + batch[2].square()
        errors = (model(batch) - batch[1]).square().flatten()
        loop.strategy.backward((errors * tokens).sum() / tokens.sum(), mean_over=tokens.sum())
        loop.strategy.step(optimizer)
    return weights_of(model)


def backward_twice(loop: Loop) -> Weights:
    model, optimizer = loop.strategy.setup(Net, sgd)
    for batch in loop.batches():
        outputs = model(batch)
        loop.strategy.backward(squared_error(outputs, batch[1]), retain_graph=True)
        loop.strategy.backward(outputs.sin().mean())
        loop.strategy.step(optimizer)
    return weights_of(model)


def touch_no_parameter(loop: Loop) -> Weights:
    model, optimizer = loop.strategy.setup(Net, sgd)
    for number, batch in enumerate(loop.batches()):
        nothing = torch.zeros((), device=loop.strategy.device, requires_grad=True)
        loop.strategy.backward(model.loss(batch) if number else nothing)
        loop.strategy.step(optimizer)
    return weights_of(model)


def add_a_layer(loop: Loop) -> Weights:
    model, optimizer = loop.strategy.setup(Net, sgd)
    loop.epoch(model, optimizer)
    model.blocks.append(extra := Block(seed=20).to(loop.strategy.device, model.head.weight.dtype))
    optimizer.add_param_group({"params": list(extra.parameters())})
    loop.epoch(model, optimizer)
    return weights_of(model)


def swap_weights(loop: Loop) -> Weights:
    model, optimizer = loop.strategy.setup(Net, kind_models.Lagging)
    loop.epoch(model, optimizer)
    optimizer.eval()
    return weights_of(model)


def hook_a_parameter(loop: Loop) -> Weights:
    def build() -> Net:
        net = Net()
        net.head.weight.register_hook(lambda gradient: gradient / 2)
        vars(net.stem.weight)["is_slow"] = True
        return net

    def optimize(net: nn.Module) -> Optimizer:
        slow, others = ([each for each in net.parameters() if hasattr(each, "is_slow") is it] for it in (True, False))
        groups: list[dict[str, Any]] = [{"params": slow, "lr": RATE / 9}, {"params": others}]
        return torch.optim.SGD(groups, RATE)

    return loop.train(build, optimize)


@dataclass(frozen=True)
class Kind:
    run: Callable[[Loop], Weights]
    warning: str | None = None
    """A word by which a warning that excuses another result is known."""
    by_default: bool = True
    """False if the gradients are not dense real tensors on every rank, which a simple plugin may take for granted."""
    shares_launch: bool = True
    """False if some ranks alone may refuse it, which ends the job."""


def _training(make_model: Callable[[], Net], **options: Any) -> Callable[[Loop], Weights]:
    return partial(Loop.train, make_model=make_model, **options)


KINDS = {
    "whole weights": Kind(edit_weights),
    "frozen teacher": Kind(distil),
    "two trained models": Kind(train_two),
    "mean over tokens": Kind(average_over_tokens),
    "parameter hooks": Kind(hook_a_parameter),
    "block that runs twice": Kind(_training(kind_models.RunsTwice)),
    "reentrant checkpoints": Kind(_training(kind_models.Recomputes)),
    "second backward": Kind(backward_twice),
    "autograd.grad": Kind(_training(kind_models.PenalisesSlope)),
    "loss inside a block": Kind(_training(kind_models.BypassesBlocks)),
    "constant loss on all ranks": Kind(touch_no_parameter),
    "added layer": Kind(add_a_layer),
    "growing buffer": Kind(_training(kind_models.GrowsATable)),
    "statistics in buffers": Kind(_training(kind_models.CountsRows), warning="rows_seen"),
    "gradient statistic": Kind(_training(Net, make_optimizer=kind_models.Normalised), warning="Normalised"),
    "swapped weights": Kind(swap_weights),
    "sparse gradients": Kind(_training(kind_models.LooksUp), by_default=False),
    "complex parameters": Kind(_training(kind_models.Rotates), by_default=False),
    "different routes": Kind(_training(kind_models.Routes), by_default=False, shares_launch=False),
}
