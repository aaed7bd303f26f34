"""The interface of a launcher."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from rankwise.clusters.membership import forget_other_jobs
from rankwise.collectives.rendezvous import Rendezvous
from rankwise.plan import Plan

Work = Callable[[Rendezvous], Any]


class Launcher(ABC):
    """Runs one piece of work on every rank of this node."""

    caller_is_rank: ClassVar[bool] = True
    """False when the ranks work on copies, so that results have to be sent back to the caller."""

    @abstractmethod
    def launch(self, plan: Plan, work: Work) -> Any:
        """Return what ``work`` returns in the caller or, if the caller is no rank, in the node's first rank."""


class InProcess(Launcher):
    """Starts nothing: the job has one rank, or something else has started them all."""

    def launch(self, plan: Plan, work: Work) -> Any:
        forget_other_jobs(os.environ)
        return work(Rendezvous(plan.layout))
