"""The driver's side of one attempt: start the actors, hear how they end, and leave none behind."""

from __future__ import annotations

import math
import signal
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import ActorDiedError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rankwise.diagnostics.causes import Cause
from rankwise.errors import RankFailedError
from rankwise.health.preemption import Preempted
from rankwise.health.watchdog import GRACE_SECONDS
from rankwise.launchers.remote_job import RankReport, RemoteJob
from rankwise.plan import Plan
from rankwise.rank_zero import log
from rankwise.ray import nodes
from rankwise.ray.placement import Placement, reserved
from rankwise.ray.worker import Location, Rank

_POLL_SECONDS = 1.0


class _FailedToStart(Exception):
    def __init__(self, report: RankReport) -> None:
        self.report = report


class Attempt(ExitStack):
    def __init__(self, plan: Plan, job: RemoteJob, per_rank: nodes.Resources) -> None:
        super().__init__()
        self._plan, self._job, self._per_rank = plan, job, per_rank
        self._actors: list[ActorHandle] = []
        self._nodes: list[str] = []
        self._terminated = False

    def run(self, *, may_restart: bool) -> list[RankReport]:
        placement = self.enter_context(reserved(self._plan, self._per_rank, is_restart=self._job.attempt > 0))
        self._announce_size(len(placement.bundles))
        try:
            running = self._start(placement)
        except _FailedToStart as failure:
            return [failure.report]
        self._catch_sigterm()
        reports = self._watch(running)
        failed = any(report.cause for report in reports)
        if not failed:  # so that exit handlers run, in which loggers upload their last lines
            ending = [actor.__ray_terminate__.remote() for actor in self._actors]
            ray.wait(ending, num_returns=len(ending), timeout=self._plan.options.report_after)
        if self._terminated and not any(report.cause and report.cause.kind == "raised" for report in reports):
            raise Preempted(128 + signal.SIGTERM)
        if may_restart and not failed and any(isinstance(report.exit, Preempted) for report in reports):
            return [
                RankReport(rank=0, cause=Cause(kind="died", rank=None, summary="Ray is draining one of its nodes."))
            ]
        return reports

    def _announce_size(self, ranks: int) -> None:
        if ranks < self._plan.world_size:
            keeps_batch = self._plan.options.global_batch_size is not None
            log.warning(
                "rankwise: going on with %d of %d ranks, as min_nodes allows.%s",
                ranks,
                self._plan.world_size,
                "" if keeps_batch else " Each step takes fewer rows now. Pass global_batch_size= to keep their number.",
            )

    def _start(self, placement: Placement) -> list[ray.ObjectRef]:
        resources = dict(self._per_rank)
        actor_class = ray.remote(
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            memory=resources.pop("memory", 0),
            resources=resources,
            max_concurrency=2,  # for preempt() beside run()
        )(Rank)
        for bundle in placement.bundles:
            strategy = PlacementGroupSchedulingStrategy(placement.group, bundle, False)
            self._actors.append(actor := actor_class.options(scheduling_strategy=strategy).remote())
            self.callback(ray.kill, actor)
        self._nodes = placement.nodes()
        job = ray.put(self._job)  # once for each node, while the actors start
        found: list[Location] = self._answers([actor.locate.remote() for actor in self._actors])
        ranked = sorted(zip(found, self._actors, strict=True), key=lambda each: self._order_of(each[0]))
        found, self._actors = [where for where, _ in ranked], [actor for _, actor in ranked]
        self._nodes = [where.node for where in found]
        layouts = self._job.layouts(self._nodes, found[0].address, max(1, math.floor(self._per_rank.get("CPU", 1))))
        (port,) = self._answers([self._actors[0].listen.remote(layouts[0])])
        return [
            actor.run.remote(job, replace(layout, port=port), _gpus_on(where.node, found))
            for actor, layout, where in zip(self._actors, layouts, found, strict=True)
        ]

    def _order_of(self, where: Location) -> tuple[bool, int, int, str]:
        """The driver's node first, since rank zero writes the files. Then by GPU, so that local ranks index them."""
        is_elsewhere = where.node != ray.get_runtime_context().get_node_id()
        return is_elsewhere, self._nodes.index(where.node), len(where.gpu or ""), where.gpu or ""

    def _answers(self, calls: list[ray.ObjectRef]) -> list[Any]:
        """An actor whose node goes before it has started does not die: Ray waits for another node."""
        start, options = time.monotonic(), self._plan.options
        next_report = options.report_after
        while pending := ray.wait(calls, num_returns=len(calls), timeout=_POLL_SECONDS)[1]:
            rank, waited = calls.index(pending[0]), time.monotonic() - start
            alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
            for number, node in enumerate(self._nodes):
                if node not in alive:
                    raise _FailedToStart(_lost(number, f"Its node, {node}, is dead."))
            if waited > options.timeout:
                raise RankFailedError(f"Ray has not started rank {rank} in {waited:.0f} s. See its raylet's log.", rank)
            if waited > next_report:
                next_report += options.report_after
                log.warning("rankwise: Ray has been starting rank %d for %.0f s.", rank, waited)
        answers = [_outcome(call, rank) for rank, call in enumerate(calls)]
        for answer in answers:
            if isinstance(answer, RankReport):
                raise _FailedToStart(answer)
        return answers

    def _catch_sigterm(self) -> None:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
            self.callback(signal.signal, signal.SIGTERM, previous or signal.SIG_DFL)

    def _watch(self, running: list[ray.ObjectRef]) -> list[RankReport]:
        reports: list[RankReport] = []
        pending, deadline, has_told = running, math.inf, False
        while pending and time.monotonic() < deadline:
            ended, pending = ray.wait(pending, timeout=_POLL_SECONDS)
            reports += [_outcome(call, running.index(call)) for call in ended]
            if any(report.cause for report in reports):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            elif not (has_told or ended) and (self._terminated or nodes.draining_nodes() & set(self._nodes)):
                has_told = True
                for actor in self._actors:
                    actor.preempt.remote()
        return reports


def _gpus_on(node: str, found: list[Location]) -> list[str]:
    return list(dict.fromkeys(where.gpu for where in found if where.node == node and where.gpu is not None))


def _outcome(call: ray.ObjectRef, rank: int) -> Any:
    """What the call returned, or a report of why it did not."""
    try:
        return ray.get(call)
    except RayError as error:
        if isinstance(error, RayTaskError) or (isinstance(error, ActorDiedError) and error.actor_init_failed):
            summary = f"rank {rank} could not start. Check that its node has the driver's Python packages."
            return RankReport(rank=rank, cause=Cause(kind="raised", rank=rank, summary=summary, details=str(error)))
        return _lost(rank, str(error))


def _lost(rank: int, account: str) -> RankReport:
    cause = Cause(
        kind="died", rank=rank, summary=f"Ray lost rank {rank}.", details=f"Ray says of rank {rank}: {account}"
    )
    return RankReport(rank=rank, cause=cause)
