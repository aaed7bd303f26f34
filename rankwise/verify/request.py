"""What is to be verified, and the answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Ending = Literal["finished", "differs", "failed", "undecided", "relaunch", "regroup"]


@dataclass(frozen=True, kw_only=True)
class Request:
    command: tuple[str, ...]
    """The script and its arguments."""
    is_module: bool
    steps: int
    tolerance: float | None
    devices: int
    num_nodes: int
    flags: Mapping[str, Any]
    """The other arguments of ``rankwise.connect`` that replace the script's."""

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes


@dataclass(frozen=True, kw_only=True)
class Cause:
    kind: str
    explanation: str
    fix: str
    spoils_comparison: bool = False
    """The two runs were not given the same work, so the difference proves nothing."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    step: int
    kind: Literal["loss", "gradient", "weight", "buffer", "setting", "rows", "steps"]
    name: str | None = None
    """The parameter, buffer or setting."""
    summary: str
    relative: float | None = None
    causes: list[Cause] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How one run of the script ended.

    "relaunch" and "regroup" ask for another try: with ranks that the script starts, and with smaller batches.
    """

    kind: Ending
    steps: int = 0
    message: str = ""
    details: str = ""
    difference: Difference | None = None
    largest: float = 0.0
    """The largest relative difference between the gradients of the steps that agree."""


@dataclass(frozen=True, kw_only=True)
class Report:
    verdict: Literal["agree", "differ", "strategy_failed", "undecided"]
    strategy: str | None
    world_size: int
    precision: str | None
    steps: int
    """How many agreed."""
    message: str
    details: str = ""
    difference: Difference | None = None
    notes: list[str]
