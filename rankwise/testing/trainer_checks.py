"""The checks of the Lightning Trainer. Each returns its largest difference from one process."""

from __future__ import annotations

import pickle
from typing import Any

import torch

from rankwise.lightning.conformance import Task, quiet_trainer
from rankwise.testing.problem import Recipe, Reference, difference
from rankwise.testing.subject import Subject, file_difference


def training(subject: Subject, **changes: Any) -> float:
    recipe = subject.recipe(**changes)
    task, reference = _start(recipe)
    _trainer(subject, recipe).fit(task, recipe.loader())
    return difference(task.network.state_dict(), reference.epoch().weights(), "the trained module")


def checkpoint(subject: Subject) -> float:
    recipe, start, path = subject.recipe(adam=True), subject.folder / "start.ckpt", subject.folder / "trainer.ckpt"
    trainer = _trainer(subject, recipe)
    trainer.fit(Task(recipe, save_start_to=start), recipe.loader())
    trainer.save_checkpoint(path, weights_only=False)
    weights = torch.load(start, map_location="cpu", weights_only=True)["state_dict"]
    reference = Reference(recipe, {name.removeprefix("network."): value for name, value in weights.items()}).epoch()
    in_file = file_difference(path, reference, "network.")
    resumed = Task(recipe)
    _trainer(subject, recipe, epochs=2).fit(resumed, recipe.loader(), ckpt_path=path)
    return max(in_file, difference(resumed.network.state_dict(), reference.epoch().weights(), "the resumed module"))


def rerun(subject: Subject) -> float:
    recipe = subject.recipe()
    task, reference = _start(recipe)
    trainer = _trainer(subject, recipe)
    (metrics,) = trainer.test(task, recipe.loader(), verbose=False)
    loss_difference = difference(metrics["loss"], reference.mean_loss(), "the test loss")
    trainer.fit(task, recipe.loader())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(task, recipe.loader())
    released = pickle.loads(pickle.dumps(task)).network
    if released.head.weight is not released.embed.weight:
        raise AssertionError("the trained module's tied weights have come apart")
    expected = reference.epoch().renew_optimizer().epoch().weights()
    return max(loss_difference, difference(released.state_dict(), expected, "the trained module"))


def _start(recipe: Recipe) -> tuple[Task, Reference]:
    torch.manual_seed(0)
    network = recipe.network()
    return Task(recipe, network), Reference(recipe, network.state_dict())


def _trainer(subject: Subject, recipe: Recipe, epochs: int = 1) -> Any:
    return quiet_trainer(recipe, max_epochs=epochs, default_root_dir=subject.folder, **subject.arguments())
