"""The interface of a launcher."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar, cast

from rankwise.clusters.membership import forget_other_jobs
from rankwise.collectives.rendezvous import Rendezvous
from rankwise.errors import ConfigurationError
from rankwise.plan import Plan
from rankwise.registry import LAUNCHERS

T = TypeVar("T")
Work = Callable[[Rendezvous], Any]


class Launcher(ABC):
    """Runs one piece of work on the ranks of this node or, if ``remote``, on those of the whole job."""

    remote: ClassVar[bool] = False
    """The ranks start on other machines, so the caller's environment and devices say nothing about them."""

    @property
    def caller_is_rank(self) -> bool:
        """False when the ranks work on copies, so that results have to be sent back to the caller."""
        return not self.remote

    def devices_per_node(self) -> Mapping[str, int] | None:
        """What a remote node has, as in ``{"cuda": 8, "cpu": 1}``. None takes the user's word for it."""
        return None

    def check(self, plan: Plan) -> None:
        """Refuse a plan that this launcher cannot honour."""
        if plan.options.min_nodes is not None:
            raise ConfigurationError(
                f"min_nodes={plan.options.min_nodes} needs launcher='ray', which can go on with fewer nodes. "
                "Drop it, or start the job with torchrun --nnodes=MIN:MAX."
            )
        if plan.options.max_restarts:
            raise ConfigurationError(
                f"max_restarts={plan.options.max_restarts} needs launcher='ray' or 'spark', which can replace a lost "
                "worker. Drop it, or use torchrun --max-restarts, or FailureConfig under Ray Train."
            )

    @abstractmethod
    def launch(self, plan: Plan, work: Callable[[Rendezvous], T]) -> T:
        """Return what ``work`` returns in the caller or, if the caller is no rank, in the first rank that it starts."""


class InProcess(Launcher):
    """Starts nothing: the job has one rank, or something else has started them all."""

    def launch(self, plan: Plan, work: Callable[[Rendezvous], T]) -> T:
        forget_other_jobs(os.environ)
        return work(Rendezvous(plan.layout))


def launcher_named(name: str) -> Launcher:
    """The launcher that a plan names. Nobody chooses "in_process" or "external", so they are not registered."""
    return InProcess() if name in ("in_process", "external") else cast(Launcher, LAUNCHERS.create(name))
