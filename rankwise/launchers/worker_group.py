"""The caller's side of a spawn or fork: watch the ranks, pass signals on, and end them all."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from rankwise.collectives.rendezvous import reserve_for_own_ranks
from rankwise.diagnostics import causes
from rankwise.diagnostics.causes import Cause
from rankwise.diagnostics.wording import name_ranks
from rankwise.errors import RankFailedError
from rankwise.health.hub import say
from rankwise.health.preemption import Preempted
from rankwise.health.watchdog import GRACE_SECONDS
from rankwise.launchers import fd_transfer
from rankwise.launchers.fork_server import ServedProcess
from rankwise.launchers.parent_pipe import ParentPipe
from rankwise.launchers.streams import StreamRelay
from rankwise.launchers.worker import Descriptors, Report, WorkerSpec
from rankwise.options import stop_signals
from rankwise.plan import Plan

Process = BaseProcess | ServedProcess
Start = Callable[[WorkerSpec, Descriptors], Process]


@dataclass
class _Rank:
    number: int
    process: Process
    reports: Connection
    has_reported: bool = False
    report: Report = None


class WorkerGroup(ExitStack):
    """One launch's ranks on this node. None is left when the ``with`` block ends."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan
        self._ranks: list[_Rank] = []
        self._causes: list[Cause] = []
        self._signals: list[int] = []
        self._terminated = False
        self.handlers: dict[int, Any] = {}
        """The caller's own signal handlers, which are ours while the ranks run."""

    def run(self, spec: WorkerSpec, start: Start) -> int:
        """Returns the descriptor of the first rank's packed result."""
        result = self.enter_context(fd_transfer.scratch_file()).fileno()
        self._relays = [StreamRelay(sys.stdout), StreamRelay(sys.stderr)]
        for relay in self._relays:
            self.callback(relay.close)
        self._catch_signals()
        try:
            self._start(spec, start, result)
            self._watch()
        except KeyboardInterrupt:
            self._interrupt()
            raise
        finally:
            self._kill()
        if self._causes:
            raise self._first_cause().error_for_caller()
        for rank in self._ranks:
            if isinstance(rank.report, SystemExit) and (rank is self._ranks[0] or rank.report.code):
                raise rank.report
        if self._terminated:  # too late for the ranks to hear of it
            raise Preempted(128 + signal.SIGTERM)
        return result

    def _catch_signals(self) -> None:
        def note(number: int, frame: FrameType | None) -> None:
            self._signals.append(number)
            self._terminated |= number == signal.SIGTERM
            if callable(self.handlers[number]) and self.handlers[number] is not signal.default_int_handler:
                self.handlers[number](number, frame)

        if threading.current_thread() is threading.main_thread():
            for number in stop_signals(self._plan.options):
                self.handlers[number] = signal.getsignal(number) or signal.SIG_DFL
                signal.signal(number, note)
                self.callback(signal.signal, number, self.handlers[number])

    def _start(self, spec: WorkerSpec, start: Start, result: int) -> None:
        first = reserve_for_own_ranks(self._plan.layout)
        with first.listener or ExitStack():
            for local_rank in range(first.layout.topology.local_size):
                layout = replace(first.layout, topology=first.layout.topology.sibling(local_rank))
                parent_pipe, (near_end, far_end) = ParentPipe(), os.pipe()
                self.callback(parent_pipe.close)
                reports = self.enter_context(Connection(near_end, writable=False))
                listener = first.listener.fileno() if first.listener and local_rank == 0 else None
                stdout, stderr = (relay.descriptor for relay in self._relays)
                try:
                    descriptors = Descriptors(parent_pipe.far_end, far_end, result, stdout, stderr, listener)
                    process = start(replace(spec, layout=layout), descriptors)
                finally:
                    parent_pipe.release()
                    os.close(far_end)
                self._ranks.append(_Rank(layout.topology.rank, process, reports))
                if first.listener:
                    first.listener.close()  # before the next fork, which would keep the port open

    def _watch(self) -> None:
        options = self._plan.options
        failed_at = done_at = notice_at = None
        while running := self._step():
            now = time.monotonic()
            if self._causes:
                failed_at = failed_at or now
                silent = {rank for cause in self._causes for rank in cause.silent}
                if now - failed_at > GRACE_SECONDS + 1 or all(rank.number in silent for rank in running):
                    return
            elif all(rank.has_reported for rank in self._ranks):
                done_at = done_at or now
                names = name_ranks(rank.number for rank in running)
                if now - done_at > options.report_after and notice_at is None:
                    notice_at = now
                    say(f"rankwise: the work is done, but a thread or an exit handler keeps {names} from ending.")
                if now - done_at > options.timeout:
                    return

    def _step(self) -> list[_Rank]:
        """Take in what has happened, wait a moment for more, and return the ranks that are still running."""
        running = [rank for rank in self._ranks if rank.process.exitcode is None]
        for rank in sorted(self._ranks, key=lambda rank: rank in running):
            if not rank.has_reported:
                self._hear(rank, has_ended=rank not in running)
        while self._signals:
            self._send(self._signals.pop())
        if running:
            reports = [rank.reports for rank in running if not rank.has_reported and not rank.reports.closed]
            pipes = [relay.pipe for relay in self._relays if relay.pipe is not None]
            # A rank's own children can hold its pipes open, so its end may show only by asking.
            wait([*reports, *pipes, *(rank.process.sentinel for rank in running)], 0.1)
        for relay in self._relays:
            relay.pump()
        return running

    def _hear(self, rank: _Rank, *, has_ended: bool) -> None:
        if not rank.reports.closed and rank.reports.poll():
            try:
                rank.report, rank.has_reported = rank.reports.recv(), True
            except (EOFError, OSError):
                rank.reports.close()
        if has_ended and not rank.has_reported:
            rank.report, rank.has_reported = causes.died(rank.number, rank.process.exitcode), True
        if isinstance(rank.report, Cause):
            self._causes.append(rank.report)

    def _first_cause(self) -> Cause:
        first = min(self._causes, key=lambda cause: cause.kind == "echo")
        same_death = [
            cause for cause in self._causes if cause.kind == first.kind == "died" and cause.rank == first.rank
        ]
        if not same_death:
            return first
        # We know the exit status, and the other ranks where it was last seen.
        known = next((cause for cause in same_death if cause.status is not None), first)
        return replace(known, details=max(cause.details for cause in same_death))

    def _interrupt(self) -> None:
        """A terminal has signalled the ranks too, and a second signal would cut their clean-up short."""
        start, passed_on = time.monotonic(), False
        with suppress(KeyboardInterrupt, RankFailedError):
            while self._step() and time.monotonic() - start < GRACE_SECONDS + 1:
                if time.monotonic() - start > 1 and not passed_on and not self._causes:
                    passed_on = True
                    self._send(signal.SIGINT)

    def _send(self, number: int) -> None:
        for rank in self._ranks:
            with suppress(ProcessLookupError, RankFailedError):
                if rank.process.pid and rank.process.exitcode is None:
                    os.kill(rank.process.pid, number)

    def _kill(self) -> None:
        self._send(signal.SIGKILL)
        deadline = time.monotonic() + GRACE_SECONDS  # a process that waits for a disk dies only afterwards
        for rank in self._ranks:
            with suppress(RankFailedError, ValueError):
                while rank.process.exitcode is None and time.monotonic() < deadline:
                    wait([rank.process.sentinel], 0.02)
                rank.process.close()
