"""What the adjustments may know of the strategy, beyond its context and its feed."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from rankwise.checkpoints.state import TrainingState
from rankwise.plan import Plan
from rankwise.strategies.needs import Needs, Workload
from rankwise.strategies.stepper import Stepper


class EngineView(Protocol):
    needs: Needs
    state: TrainingState  # replaced when the engine takes the model, so read it at each use
    stepper: Stepper

    @property
    def plan(self) -> Plan: ...


class StepRunner(Protocol):
    """What runs a training step, and says whether its loss needs a graph."""

    module: nn.Module
    workload: Workload

    @property
    def device(self) -> torch.device: ...

    @property
    def world_size(self) -> int: ...

    @property
    def backward_communicates(self) -> bool: ...

    def backward_leaves(self) -> Iterable[Tensor]: ...

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...
