"""Launchers whose ranks start on other machines, and start again when a worker is lost."""

from __future__ import annotations

import secrets
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from rankwise.diagnostics.causes import Cause
from rankwise.errors import ConfigurationError
from rankwise.launchers.base import Launcher, Work
from rankwise.launchers.remote_job import RankReport, RemoteJob, pack, unpack
from rankwise.plan import Plan
from rankwise.rank_zero import log

# A user's exception explains the deaths and broken collectives that follow it, and a death explains the rest.
_BLAME = ("raised", "died", "stuck", "echo")


class RemoteLauncher(Launcher):
    """Sends the work, restarts it after a loss, and returns rank zero's result. A subclass runs one attempt."""

    remote = True

    @property
    @abstractmethod
    def pickler(self) -> ModuleType:
        """The system's own cloudpickle."""

    @abstractmethod
    def run_attempt(self, plan: Plan, job: RemoteJob) -> Sequence[RankReport]:
        """Call ``job.run`` in a new worker for each rank, and leave no worker behind.

        After a report with a cause, wait a few seconds for the others: the first is often only a consequence.
        """

    def check(self, plan: Plan) -> None:
        if plan.options.min_nodes is not None:
            super().check(plan)

    def restarts_allowed(self, plan: Plan) -> int:
        return plan.options.max_restarts

    def launch(self, plan: Plan, work: Work) -> Any:
        allowed = self.restarts_allowed(plan)
        name = f"{plan.launcher}-{secrets.token_hex(8)}" if allowed else None
        job = RemoteJob(work=self._packed(plan, work), name=name)
        while True:
            reports = sorted(self.run_attempt(plan, job), key=lambda report: report.rank)
            if (cause := first_cause(reports)) is None:
                break
            if not is_loss(cause):
                raise cause.error_for_caller()
            if job.attempt >= allowed:
                raise replace(cause, summary=f"{cause.summary} {_no_restart(allowed)}").error_for_caller()
            job = replace(job, attempt=job.attempt + 1)
            log.warning("rankwise: restart %d of %d, because %s", job.attempt, allowed, cause.summary)
        for report in reports:
            if report.exit is not None and (report.rank == 0 or report.exit.code):
                raise report.exit
        assert reports[0].result is not None
        return unpack(reports[0].result)

    def _packed(self, plan: Plan, work: Work) -> bytes:
        try:
            return pack(work, self.pickler)
        except Exception as error:
            raise ConfigurationError(
                f"launcher={plan.launcher!r} sends the model, data and callbacks to each rank, but pickling failed: "
                f"{error}. Open files, locks and connections inside the ranks, as in the module's setup()."
            ) from error


def first_cause(reports: Sequence[RankReport]) -> Cause | None:
    """Among causes of one kind, the one that a rank or its launcher gave first hand."""
    found = [(report.cause, report.rank) for report in reports if report.cause is not None]
    found.sort(key=lambda each: (_BLAME.index(each[0].kind), each[0].rank != each[1]))
    return found[0][0] if found else None


def is_loss(cause: Cause) -> bool:
    """A worker that died or whose machine fell silent. Ranks that answer, and wait for each other, would again."""
    return cause.kind == "died" or (cause.kind == "stuck" and bool(cause.silent))


def _no_restart(allowed: int) -> str:
    if allowed == 0:
        return "Pass max_restarts= to have the job go on from its newest checkpoint."
    return f"It has used up its {allowed} restart{'' if allowed == 1 else 's'}. Raise max_restarts= for more."
