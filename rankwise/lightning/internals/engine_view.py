"""What the adjustments may know of the strategy."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch import Tensor, nn

from rankwise.checkpoints.saves import Saves
from rankwise.checkpoints.state import TrainingState
from rankwise.context import RankContext
from rankwise.plan import Plan
from rankwise.strategies.checked_stepper import CheckedStepper
from rankwise.strategies.needs import Needs, Workload
from rankwise.strategies.stepper import Stepper


class EngineView(Protocol):
    context: RankContext
    saves: Saves
    needs: Needs
    workload: Workload
    attached: bool
    module: nn.Module
    state: TrainingState  # replaced when the engine takes the model, so read it at each use
    stepper: Stepper
    checks: CheckedStepper  # exists while a model is attached

    @property
    def plan(self) -> Plan: ...

    @property
    def backward_communicates(self) -> bool: ...

    def backward_leaves(self) -> Iterable[Tensor]: ...

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...
