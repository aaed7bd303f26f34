"""The strategy under test, and the way in which the checks start it."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from rankwise.connector import connect
from rankwise.strategies import Strategy
from rankwise.testing.problem import Recipe, Reference, difference


@dataclass(frozen=True)
class Subject:
    strategy: str | Strategy
    flags: dict[str, Any]
    folder: Path

    def arguments(self) -> dict[str, Any]:
        """For ``connect`` or a Trainer. Each run gets a copy of an instance, so that none sees another's state."""
        return {"strategy": copy.deepcopy(self.strategy), **self.flags}

    def connect(self) -> Strategy:
        return connect(**self.arguments())

    def recipe(self, **changes: Any) -> Recipe:
        strategy = self.connect()
        replicas = strategy.data_replica[1]
        sharing = strategy.world_size // replicas  # ranks that split one batch get unequal parts of it
        return replace(Recipe(replicas=replicas, batch_size=2 * sharing + 1), **changes)


def file_difference(path: Path, reference: Reference, prefix: str = "") -> float:
    """How far a checkpoint, read without rankwise's help, is from one process's weights and optimizer state."""
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    saved, expected = checkpoint["optimizer_states"][0], reference.optimizer.state_dict()
    weights = {prefix + name: value for name, value in reference.weights().items()}
    return max(
        difference(checkpoint["state_dict"], weights, "the checkpoint's state_dict"),
        difference(saved["state"], expected["state"], "the checkpoint's optimizer state"),
        difference(saved["param_groups"], expected["param_groups"], "the checkpoint's parameter groups"),
    )
