"""The checks of the plain loop. Each returns its largest difference from one process, over all ranks."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

import torch

from rankwise.containers import copy_to_cpu, map_tensors
from rankwise.strategies import Strategy
from rankwise.testing.problem import Recipe, Reference, Weights, difference, rerun_difference, worst_rank
from rankwise.testing.subject import Subject, file_difference


def collectives(subject: Subject) -> float:
    answers = subject.connect().launch(_use_collectives)
    ranks = torch.arange(1.0, len(answers) + 1)
    expected = {
        "sum": ranks.sum().repeat(3),
        "mean": ranks.mean().repeat(3),
        "min": ranks.min().repeat(3),
        "max": ranks.max().repeat(3),
        "number": ranks.mean(),
        "gather": ranks.unsqueeze(1).repeat(1, 3),
        "broadcast": "x" * len(answers),
    }
    return max(
        difference(answer, expected | {"rank": rank, "input": ranks[rank].repeat(3)}, f"rank {rank}'s answer")
        for rank, answer in enumerate(answers)
    )


def _use_collectives(strategy: Strategy) -> list[dict[str, Any]]:
    own = torch.full((3,), strategy.rank + 1.0).to(strategy.device)
    answer: dict[str, Any] = {op: strategy.reduce(own, op) for op in ("sum", "mean", "min", "max")}
    strategy.barrier()
    answer |= {
        "number": strategy.reduce(strategy.rank + 1),
        "gather": strategy.all_gather(own),
        "broadcast": strategy.broadcast("x" * (strategy.rank + 1), src=strategy.world_size - 1),
        "rank": strategy.rank,
        "input": own,
    }
    return strategy.gather_objects(map_tensors(copy_to_cpu, answer))


def training(subject: Subject, **changes: Any) -> float:
    recipe = subject.recipe(**changes)
    start, ends = subject.connect().launch(_train_once, recipe)
    return worst_rank(ends, Reference(recipe, start).epoch().weights())


def _train_once(strategy: Strategy, recipe: Recipe) -> tuple[Weights, list[Weights]]:
    run = _Run(strategy, recipe)
    return strategy.broadcast(run.weights()), strategy.gather_objects(run.epoch().weights())


def checkpoint(subject: Subject) -> float:
    recipe, path = subject.recipe(adam=True), subject.folder / "plain.ckpt"
    start, ends = subject.connect().launch(_save_and_resume, recipe, path)
    reference = Reference(recipe, start).epoch()
    return max(file_difference(path, reference), worst_rank(ends, reference.epoch().weights()))


def _save_and_resume(strategy: Strategy, recipe: Recipe, path: Path) -> tuple[Weights, list[Weights]]:
    first = _Run(strategy, recipe)
    start = strategy.broadcast(first.weights())
    first.epoch()
    strategy.save(path, model=first.model, optimizer=first.optimizer, scheduler=first.scheduler)
    second = _Run(strategy, recipe)
    strategy.load(path, model=second.model, optimizer=second.optimizer, scheduler=second.scheduler)
    return start, strategy.gather_objects(second.epoch().weights())


def rerun(subject: Subject) -> float:
    recipe = subject.recipe()
    start, loss, model = subject.connect().launch(_train_evaluate_train, recipe)
    return rerun_difference(recipe, start, loss, pickle.loads(pickle.dumps(model)))


def _train_evaluate_train(strategy: Strategy, recipe: Recipe) -> tuple[Weights, float, Any]:
    first = _Run(strategy, recipe)
    start = strategy.broadcast(first.weights())
    module = first.epoch().model.module
    model, _ = strategy.setup(lambda: module)
    total, rows = 0.0, 0
    with torch.no_grad():
        for batch in strategy.shard(recipe.loader(), train=False):
            loss = model.loss(batch).item()
            if not strategy.is_filler:
                total, rows = total + loss * len(batch[0]), rows + len(batch[0])
    mean = strategy.reduce(total, "sum") / strategy.reduce(rows, "sum")
    return start, mean, _Run(strategy, recipe, module).epoch().model


class _Run:
    def __init__(self, strategy: Strategy, recipe: Recipe, module: torch.nn.Module | None = None) -> None:
        self._strategy, self._recipe = strategy, recipe
        torch.manual_seed(torch.initial_seed() % 2**31 + strategy.rank + 1)  # the strategy must make replicas agree
        self.model, self.optimizer = strategy.setup(lambda: module or recipe.network(), recipe.optimizer)
        self.scheduler = recipe.scheduler(self.optimizer)

    def epoch(self) -> _Run:
        strategy, recipe = self._strategy, self._recipe
        for index, batch in enumerate(strategy.shard(recipe.loader())):
            with strategy.accumulate(not recipe.steps_after(index)):
                strategy.backward(self.model.loss(batch) / recipe.accumulate)
            if recipe.steps_after(index):
                strategy.step(self.optimizer, clip_norm=recipe.clip_norm, clip_value=recipe.clip_value)
                self.scheduler.step()
        return self

    def weights(self) -> Weights:
        weights: Weights = map_tensors(copy_to_cpu, self.model.state_dict())
        return weights
