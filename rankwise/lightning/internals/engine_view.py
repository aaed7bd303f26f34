"""What the adjustments may know of the strategy, beyond its context and its feed."""

from typing import Protocol

from rankwise.checkpoints.state import TrainingState
from rankwise.plan import Plan
from rankwise.strategies.needs import Needs
from rankwise.strategies.stepper import Stepper


class EngineView(Protocol):
    needs: Needs
    state: TrainingState  # replaced when the engine takes the model, so read it at each use
    stepper: Stepper

    @property
    def plan(self) -> Plan: ...
