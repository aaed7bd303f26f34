"""The driver's side of one barrier stage: tell each task its rank, hear how each ends, and leave none behind."""

from __future__ import annotations

import pickle
import re
import secrets
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue

from pyspark import RDD, InheritableThread, SparkContext

from rankwise.clusters.base import LOOPBACK
from rankwise.diagnostics import causes
from rankwise.errors import RankwiseError
from rankwise.health.watchdog import GRACE_SECONDS
from rankwise.launchers.remote_job import RankReport, RemoteJob
from rankwise.plan import Plan
from rankwise.rank_zero import log
from rankwise.spark import placement, slots
from rankwise.spark.channel import Ended, Hello, Listening, Output, Server
from rankwise.spark.rank import Assignment
from rankwise.spark.task import run_task

# Spark tells why a stage failed only in words.
_LOST_WORKER = re.compile(r"ExecutorLostFailure|ExecutorDecommission|Python worker exited unexpectedly")
_FAILED_PARTITION = re.compile(r"ResultTask\(\d+, (\d+)\)")


class Attempt:
    def __init__(self, context: SparkContext, plan: Plan, job: RemoteJob) -> None:
        self._context, self._plan, self._job = context, plan, job
        self._events: SimpleQueue[tuple[Connection | None, object]] = SimpleQueue()
        self._tasks: dict[Connection, Hello] = {}
        self._ranks: list[Connection] = []
        self._assignments: list[Assignment] = []
        self._reports: dict[int, RankReport] = {}
        self._ended: set[Connection] = set()
        self._tag = f"rankwise-{secrets.token_hex(8)}"

    def run(self) -> list[RankReport]:
        context, ranks = self._context, self._plan.world_size
        with ExitStack() as stack:
            job = context.broadcast(pickle.dumps(self._job, pickle.HIGHEST_PROTOCOL))
            stack.callback(self._while_spark_runs, job.destroy)
            server = Server(*_driver_addresses(context), lambda *event: self._events.put(event))
            task = partial(run_task, server.address, job)
            stage = context.parallelize(range(ranks), ranks).barrier().mapPartitions(task)
            thread = InheritableThread(partial(self._submit, stage), name="rankwise-spark-job", daemon=True)
            stack.callback(self._while_spark_runs, partial(self._end_stage, thread))
            stack.callback(server.close)
            thread.start()
            self._watch()
        return list(self._reports.values())

    def _submit(self, stage: RDD) -> None:
        try:
            self._context.addJobTag(self._tag)
            self._context.setJobDescription(f"rankwise: {self._plan.strategy} on {self._plan.world_size} ranks")
            stage.collect()
        except Exception as error:
            self._events.put((None, error))

    def _watch(self) -> None:
        options, ranks = self._plan.options, self._plan.world_size
        start, patience = time.monotonic(), options.report_after
        while not self._hear_until(
            lambda: bool(self._ranks) or self._has_failed, min(patience, options.timeout), start
        ):
            waiting = f"Spark has started {len(self._tasks)} of this job's {ranks} tasks"
            if patience >= options.timeout:
                raise RankwiseError(
                    f"{waiting} in {options.timeout:g} s. End the jobs that hold the task slots, or raise timeout=."
                )
            log.warning("rankwise: after %g s, %s. It starts them when a slot is free for each.", patience, waiting)
            patience *= 2
        self._hear_until(lambda: len(self._reports) == ranks or self._has_failed)
        # After a failure the others' reports may name the cause. After success, exit handlers run.
        grace = GRACE_SECONDS + 1 if self._has_failed else options.report_after
        self._hear_until(lambda: len(self._ended) == len(self._tasks) or not self._are_under_way, grace)

    @property
    def _has_failed(self) -> bool:
        return any(report.cause is not None for report in self._reports.values())

    @property
    def _are_under_way(self) -> bool:
        """Every rank has been told its place."""
        return bool(self._ranks) and not self._assignments

    def _hear_until(
        self, is_done: Callable[[], bool], seconds: float | None = None, since: float | None = None
    ) -> bool:
        deadline = None if seconds is None else (since or time.monotonic()) + seconds
        while not is_done():
            if deadline is not None and time.monotonic() > deadline:
                return False
            with suppress(Empty):
                self._hear(*self._events.get(timeout=0.2))
        return True

    def _hear(self, source: Connection | None, message: object) -> None:
        if source is None:
            assert isinstance(message, Exception)
            self._note_failed_stage(message)
        elif isinstance(message, Hello):
            self._tasks[source] = message
            if len(self._tasks) == self._plan.world_size:
                self._place_ranks()
        elif isinstance(message, Listening):
            for connection, (layout, executor, gpu) in list(zip(self._ranks, self._assignments, strict=True))[1:]:
                _send(connection, Assignment(replace(layout, port=message.port), executor, gpu))
            self._assignments = []
        elif isinstance(message, Output):
            print(message.text, end="", file=getattr(sys, message.stream), flush=True)
        elif isinstance(message, RankReport):
            self._reports[message.rank] = message
        elif isinstance(message, Ended) and source in self._tasks and source not in self._ended:
            self._ended.add(source)
            self._note_death(self._tasks[source].partition, message.status)

    def _place_ranks(self) -> None:
        if slots.is_local(self._context) and self._plan.accelerator == "cuda":
            gpus = slots.drivers_gpus(self._context)
            self._tasks = {key: task._replace(gpus=[gpus[task.partition]]) for key, task in self._tasks.items()}
        self._ranks = sorted(self._tasks, key=lambda connection: placement.in_rank_order(self._tasks[connection]))
        self._assignments = placement.assign(self._plan, self._job, [self._tasks[each] for each in self._ranks])
        _send(self._ranks[0], self._assignments[0])  # the others wait for its port

    def _note_death(self, partition: int, status: int | None) -> None:
        tasks = [self._tasks[connection] for connection in self._ranks]
        rank = next((rank for rank, task in enumerate(tasks) if task.partition == partition), partition)
        # Spark kills the other tasks once one is lost, and those deaths explain nothing.
        if rank in self._reports or (status is None and self._has_failed and self._knows_first_fault):
            return
        cause = causes.died(rank, status)
        if status is None:
            executor = f" at {tasks[rank].executor}" if tasks else ""
            cause = replace(cause, summary=f"rank {rank} was lost with its Spark executor or Python worker{executor}.")
        self._reports[rank] = RankReport(rank=rank, cause=cause)

    @property
    def _knows_first_fault(self) -> bool:
        return any(
            report.cause is not None and report.cause.kind != "echo" and report.cause.rank in (report.rank, None)
            for report in self._reports.values()
        )

    def _note_failed_stage(self, error: Exception) -> None:
        text = str(error)
        if _LOST_WORKER.search(text) and (failed := _FAILED_PARTITION.search(text)):
            self._note_death(int(failed[1]), None)
        elif not self._has_failed and len(self._reports) < self._plan.world_size:
            reason = "\n".join(line for line in text.splitlines() if line.strip() and not line.startswith("\t"))
            raise RankwiseError(
                f"Spark ended the job that runs the ranks. If it was not cancelled, check that every executor has "
                f"rankwise installed and can connect to the driver. {reason}"
            ) from None

    def _end_stage(self, thread: InheritableThread) -> None:
        if self._tasks:
            thread.join(GRACE_SECONDS)  # tasks that end by themselves keep their workers for the next launch
        deadline = time.monotonic() + GRACE_SECONDS
        while thread.is_alive() and time.monotonic() < deadline:  # again, if the job was not yet submitted
            self._context.cancelJobsWithTag(self._tag)
            thread.join(0.2)

    def _while_spark_runs(self, clean_up: Callable[[], None]) -> None:
        if self._context is SparkContext._active_spark_context:
            clean_up()


def _send(connection: Connection, message: object) -> None:
    with suppress(OSError):  # the task's end is on its way as an event
        connection.send(message)


def _driver_addresses(context: SparkContext) -> tuple[str, str]:
    """Where executors reach the driver, and what it listens on: the same as for Spark's own connections."""
    if slots.is_local(context):
        return LOOPBACK, LOOPBACK
    host = context.getConf().get("spark.driver.host")
    return host.strip("[]"), context.getConf().get("spark.driver.bindAddress", host).strip("[]")
