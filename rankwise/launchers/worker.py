"""The life of a spawned or forked rank: take over from the caller, work, report, and end tidily."""

from __future__ import annotations

import atexit
import gc
import logging
import multiprocessing
import multiprocessing.spawn
import multiprocessing.util
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from rankwise.clusters.base import Layout
from rankwise.clusters.membership import forget_other_jobs
from rankwise.collectives.rendezvous import Rendezvous
from rankwise.diagnostics import causes, stacks
from rankwise.diagnostics.causes import Cause
from rankwise.errors import ConfigurationError, RankFailedError
from rankwise.health import supervision
from rankwise.health.watchdog import ExitPolicy, Watchdog
from rankwise.launchers import fd_transfer, parent_pipe, streams
from rankwise.launchers.base import Work
from rankwise.launchers.inheritance import Inheritance


class Descriptors(NamedTuple):
    parent_pipe: int
    report: int
    result: int
    stdout: int
    stderr: int
    listener: int | None = None


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    layout: Layout
    env: dict[str, str]
    script: dict[str, Any]
    """For ``multiprocessing.spawn.prepare``: the folder, the search path, the arguments and the main module."""
    inheritance: Inheritance
    launch_site: str
    held_signals: frozenset[int]


Report = Cause | SystemExit | None
"""Why the job failed, how the rank left in good order, or None for a rank that returned."""


class _Reporter(ExitPolicy):
    """The caller prints the cause, once."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor, readable=False)
        self._unsent = threading.Lock()

    def send(self, report: Report) -> None:
        if self._unsent.acquire(blocking=False):
            with suppress(OSError):
                self._connection.send(report)

    def at_exit(self, watchdog: Watchdog) -> None:
        """The report has gone out already."""

    def abandon(self, cause: Cause, rank: int) -> NoReturn:
        self.send(cause)
        os._exit(1)


def run_spawned(spec_file: int, work_file: int, *descriptors: int) -> NoReturn:
    with open(spec_file, "rb") as file:
        file.seek(0)
        spec: WorkerSpec = pickle.load(file)

    def load_work() -> Work:
        _import_script(spec)
        try:
            work: Work = fd_transfer.unpack(work_file)
        except (AttributeError, ImportError) as error:
            raise ConfigurationError(
                f"A spawned rank cannot find part of its work: {error}. Define classes and functions at the top level "
                "of a file, outside `if __name__ == \"__main__\":`, or use strategy='ddp' or 'ddp_fork'."
            ) from error
        os.close(work_file)
        spec.inheritance.restore()
        return work

    _run(spec, Descriptors(*descriptors), load_work, [])


def run_forked(
    spec: WorkerSpec, descriptors: Descriptors, work: Work, handlers: dict[int, Any], files: list[Any]
) -> NoReturn:
    atexit._clear()  # the caller's handlers would remove its temporary files, or finish its logging run
    gc.freeze()
    signal.set_wakeup_fd(-1)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    spec.inheritance.restore_after_fork()
    _run(spec, descriptors, lambda: work, files)


def _run(spec: WorkerSpec, descriptors: Descriptors, load_work: Callable[[], Work], files: list[Any]) -> NoReturn:
    status = 1
    try:
        parent_pipe.die_with_parent(descriptors.parent_pipe)
        streams.adopt(descriptors.stdout, descriptors.stderr)
        reporter = _Reporter(descriptors.report)
        supervision.set_exit_policy(reporter)
        report = _work(spec, descriptors, load_work)
        watchdog = supervision.current_watchdog()
        if not isinstance(report, Cause):
            report = supervision.await_others() or report
        reporter.send(report)
        status = int(isinstance(report, Cause))
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        _tidy_up(files)
        if watchdog is not None and watchdog.rank != 0 and spec.layout.topology.num_nodes > 1 and not status:
            # Our caller's next launch must not meet this one's rank zero on the job's port.
            watchdog.wait_until(lambda: watchdog.hub_is_gone, watchdog.limits.timeout)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _work(spec: WorkerSpec, descriptors: Descriptors, load_work: Callable[[], Work]) -> Report:
    topology = spec.layout.topology
    try:
        os.environ.clear()
        os.environ.update(spec.env)
        forget_other_jobs(os.environ)
        stacks.launch_site = spec.launch_site
        signal.pthread_sigmask(signal.SIG_SETMASK, spec.held_signals)
        listener = None if descriptors.listener is None else socket.socket(fileno=descriptors.listener)
        result = load_work()(Rendezvous(spec.layout, listener))
        if topology.local_rank == 0:
            _pack_result(result, descriptors.result)
    except BaseException as error:
        if isinstance(error, SystemExit) and supervision.is_orderly(error):
            return error
        return _cause_behind(error, topology.rank)
    return None


def _pack_result(result: object, descriptor: int) -> None:
    try:
        fd_transfer.pack(result, descriptor)
    except Exception as error:
        raise ConfigurationError(
            f"The first rank's result goes back to the caller, but pickling it failed: {error}. "
            "Return tensors and plain data, such as a state_dict."
        ) from error


def _cause_behind(error: BaseException, rank: int) -> Cause:
    watchdog = supervision.current_watchdog()
    own = replace(causes.raised(error, rank), fatal=True)
    if watchdog is None:
        if isinstance(error, RankFailedError):  # from replicas that are threads of this process
            return replace(own, rank=error.rank, error_type="rankwise.errors:RankFailedError/RankFailedError")
        return own
    known = watchdog.cause if watchdog.told else None
    cause = replace(known or own, fatal=True)
    watchdog.declare(cause)
    watchdog.told = True
    return cause


def _import_script(spec: WorkerSpec) -> None:
    process = multiprocessing.current_process()
    topology = spec.layout.topology
    ranks = {"RANK": str(topology.rank)} if topology.world_size > 1 and "RANK" not in os.environ else {}
    os.environ.update(ranks)  # for rank_zero_only at the top of the script
    process._inheriting = True  # type: ignore[attr-defined]
    try:
        multiprocessing.spawn.prepare(spec.script)
    finally:
        del process._inheriting  # type: ignore[attr-defined]
        for name in ranks:
            os.environ.pop(name, None)


def _tidy_up(inherited_files: list[Any]) -> None:
    """The steps of the interpreter's shutdown that users' data depends on."""
    supervision.leave()
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    logging.shutdown()
    streams.finish(streams.open_files())
    streams.flush([*inherited_files, sys.__stdout__])
