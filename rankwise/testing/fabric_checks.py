"""The checks of Fabric. Each returns its largest difference from one process, over all ranks."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from rankwise.containers import copy_to_cpu, map_tensors
from rankwise.lightning.fabric.bridge import FabricBridge
from rankwise.lightning.fabric.fabric import Fabric
from rankwise.testing.problem import Recipe, Reference, Weights, difference, rerun_difference, worst_rank
from rankwise.testing.subject import Subject


def collectives(subject: Subject) -> float:
    answers = _launch(subject, _use_collectives)
    ranks = torch.arange(1.0, len(answers) + 1)
    expected = {
        "sum": ranks.sum().repeat(3),
        "mean": ranks.mean().repeat(3),
        "max": ranks.max().repeat(3),
        "nested": {"number": ranks.mean()},
        "gather": ranks.repeat_interleave(3),
        "broadcast": "x" * len(answers),
    }
    return max(difference(answer, expected, f"rank {rank}'s answer") for rank, answer in enumerate(answers))


def _use_collectives(fabric: Fabric) -> list[dict[str, Any]]:
    own = torch.full((3,), fabric.global_rank + 1.0).to(fabric.device)
    answer: dict[str, Any] = {op: fabric.all_reduce(own.clone(), reduce_op=op) for op in ("sum", "mean", "max")}
    fabric.barrier()
    answer |= {
        "nested": fabric.all_reduce({"number": fabric.global_rank + 1.0}),
        "gather": cast(torch.Tensor, fabric.all_gather(own)).flatten(),
        "broadcast": fabric.broadcast("x" * (fabric.global_rank + 1), src=fabric.world_size - 1),
    }
    return _of_all_ranks(fabric, answer)


def training(subject: Subject, **changes: Any) -> float:
    recipe = subject.recipe(**changes)
    start, ends = _launch(subject, _train_once, recipe)
    return worst_rank(ends, Reference(recipe, start).epoch().weights())


def _train_once(fabric: Fabric, recipe: Recipe) -> tuple[Weights, list[Weights]]:
    run = _Run(fabric, recipe)
    return run.weights()[0], run.epoch().weights()


def checkpoint(subject: Subject) -> float:
    recipe, path = subject.recipe(adam=True), subject.folder / "fabric.ckpt"
    start, ends = _launch(subject, _save_and_resume, recipe, path)
    reference, saved = Reference(recipe, start).epoch(), torch.load(path, map_location="cpu", weights_only=True)
    in_file = max(
        difference(saved["model"], reference.weights(), "the checkpoint's model"),
        difference(saved["optimizer"], reference.optimizer.state_dict(), "the checkpoint's optimizer"),
    )
    return max(in_file, worst_rank(ends, reference.epoch().weights()))


def _save_and_resume(fabric: Fabric, recipe: Recipe, path: Path) -> tuple[Weights, list[Weights]]:
    first = _Run(fabric, recipe)
    start = first.weights()[0]
    fabric.save(path, first.epoch().state())
    second = _Run(fabric, recipe, separately=True)
    fabric.load(path, second.state())
    return start, second.epoch().weights()


def rerun(subject: Subject) -> float:
    recipe = subject.recipe()
    start, loss, released = _launch(subject, _train_evaluate_train, recipe)
    released = getattr(released, "module", released)  # a spawn sends back the module alone
    return rerun_difference(recipe, start, loss, released)


def _train_evaluate_train(fabric: Fabric, recipe: Recipe) -> tuple[Weights, float, nn.Module]:
    first = _Run(fabric, recipe)
    start, sums = first.weights()[0], torch.zeros(2)
    first.epoch()
    with torch.no_grad():
        for batch in first.loader:
            loss = first.model.loss(batch).item()
            if not cast(FabricBridge, fabric.strategy).is_filler:
                sums += torch.tensor([loss, 1.0]) * len(batch[0])
    total, rows = torch.stack(_of_all_ranks(fabric, sums)).sum(0).tolist()
    return start, total / rows, _Run(fabric, recipe, first.model.module).epoch().model


class _Run:
    def __init__(
        self, fabric: Fabric, recipe: Recipe, module: nn.Module | None = None, *, separately: bool = False
    ) -> None:
        self._fabric, self._recipe = fabric, recipe
        torch.manual_seed(torch.initial_seed() % 2**31 + fabric.global_rank + 1)  # set-up must make replicas agree
        with fabric.init_module():
            module = module or recipe.network()
        if separately:
            self.model = fabric.setup_module(module)
            self.optimizer = fabric.setup_optimizers(recipe.optimizer(self.model))
            self.scheduler = recipe.scheduler(self.optimizer)
        else:
            optimizer = recipe.optimizer(module)
            scheduler = recipe.scheduler(optimizer)
            self.model, self.optimizer, self.scheduler = fabric.setup(module, optimizer, scheduler=scheduler)
        self.model.mark_forward_method("loss")
        self.loader: Any = fabric.setup_dataloaders(recipe.loader())

    def epoch(self) -> _Run:
        fabric, recipe = self._fabric, self._recipe
        for index, batch in enumerate(self.loader):
            with fabric.no_backward_sync(self.model, not recipe.steps_after(index)):
                fabric.backward(self.model.loss(batch) / recipe.accumulate)
            if recipe.steps_after(index):
                if recipe.clip_norm or recipe.clip_value:
                    fabric.clip_gradients(self.model, self.optimizer, recipe.clip_value, recipe.clip_norm)
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.scheduler.step()
        return self

    def state(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def weights(self) -> list[Weights]:
        return _of_all_ranks(self._fabric, self.model.state_dict())


def _launch(subject: Subject, function: Callable[..., Any], *args: object) -> Any:
    return Fabric(**subject.arguments()).launch(function, *args)


def _of_all_ranks(fabric: Fabric, value: object) -> list[Any]:
    return cast(FabricBridge, fabric.strategy).core.gather_objects(map_tensors(copy_to_cpu, value))
