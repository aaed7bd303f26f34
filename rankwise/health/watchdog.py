"""The thread in each rank that sends its heartbeat, hears why the job ends, and ends a rank that cannot leave."""

from __future__ import annotations

import os
import selectors
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import NoReturn

from rankwise.diagnostics import activity, causes
from rankwise.diagnostics.causes import Cause
from rankwise.health import diagnosis
from rankwise.health.diagnosis import JobState, Limits
from rankwise.health.hub import announce, say
from rankwise.health.probe import Probe, Status
from rankwise.health.wire import Message, Wire, private, signal_on_input

GRACE_SECONDS = 5.0
"""How long a rank gets to leave by itself, and to run its hooks, once the job is lost."""
_HURRIED_SECONDS = 0.1


class ExitPolicy:
    """What the launcher of this process does when the job ends. This one is for srun, torchrun and their like."""

    def job_is_lost(self, cause: Cause) -> None:
        """Called once, from the watchdog's thread."""

    def at_exit(self, watchdog: Watchdog) -> None:
        """The script has ended. Launchers merge the ranks' output, so each rank repeats the cause: any may be last."""
        if watchdog.lost:
            say(watchdog.lost.last_line)

    def abandon(self, cause: Cause, rank: int) -> NoReturn:
        """End this process now, from any thread."""
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        say(str(cause.error()) if rank == 0 or (rank == 1 and 0 in cause.silent) else cause.last_line)
        os._exit(1)


class Watchdog:
    def __init__(self, rank: int, limits: Limits, address: str, exit_policy: ExitPolicy) -> None:
        self.rank, self.limits, self.exit_policy = rank, limits, exit_policy
        self.probe = Probe(limits.world_size)
        self.launch, self.working, self.finished = 0, False, False
        self.cause: Cause | None = None
        self.told = False
        """The cause has reached the script as an exception, so what happens next is the script's business."""
        self.recovered = self.all_finished = self.hub_left = self.hub_is_gone = False
        self._address = address
        self._wire: Wire | None = None
        self._alarm: Wire | None = None
        self._changed = threading.Condition()
        self._heard = self._cause_since = time.monotonic()
        self._last_wait: Status | None = None
        self._sent_stack, self._next_report = "", 0.0
        self._interrupted: float | None = None
        self._leaving = self._closed = False
        self._wakeup_reader, self.wakeup = map(private, socket.socketpair())
        self.wakeup.setblocking(False)
        threading.Thread(target=self._watch, name="rankwise-watchdog", daemon=True).start()

    @property
    def lost(self) -> Cause | None:
        return self.cause if self.cause is not None and self.cause.fatal else None

    def connect(self, address: tuple[str, int], token: str) -> None:
        wire, alarm = (Wire(socket.create_connection(address, timeout=min(30, self.limits.timeout))) for _ in range(2))
        # A stopped process reads nothing, and may be alone on its host. Input on this line makes it continue.
        signal_on_input(alarm.fileno(), os.getpid(), signal.SIGCONT)
        alarm.send({"token": token, "alarm": True})
        wire.send({"token": token, "rank": self.rank, "world_size": self.limits.world_size})
        self._wire, self._alarm, self._heard = wire, alarm, time.monotonic()
        self.send_heartbeat()

    def send_heartbeat(self) -> None:
        with suppress(OSError):
            self.wakeup.send(b"\0")

    def wait_until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(condition, seconds))

    def declare(self, cause: Cause) -> None:
        """Tell the hub of a fault, from any thread. Without a hub, or a rank zero to run it, take it as the cause."""
        if self._wire is not None and not self.hub_is_gone:
            self._wire.send({"failure": asdict(cause)})
            if cause.fatal and self._alarm is not None and time.monotonic() - self._heard > self.limits.silence:
                self._alarm.send({})
        if self._wire is None or self.hub_left or self.hub_is_gone:
            self.learn(cause)

    def first_cause(self, own: Cause) -> Cause:
        """Why this launch failed, given the exception that this rank has met."""

        def is_known() -> bool:
            return self.cause is not None and (self.cause.fatal or (not own.fatal and self.cause.launch == own.launch))

        if own.kind == "echo" and self.hub_left:
            waiting = Status(operation="a collective", line=own.line)
            own = diagnosis.left_early(JobState(statuses={0: Status(finished=True), self.rank: waiting}), [self.rank])
        self.declare(own)
        if not self.wait_until(is_known, 3 + 2 * self.limits.interval):
            if own.kind == "echo" and self._last_wait is not None:
                own = diagnosis.timed_out(self._own_job_state(self._last_wait), self.limits)
            self.declare(own)
            self.learn(own)
        assert self.cause is not None
        return self.cause

    def learn(self, cause: Cause) -> None:
        with self._changed:
            if self.lost:
                return
            if self.cause is None or (self.cause.summary, self.cause.launch) != (cause.summary, cause.launch):
                self.told = self.recovered = False
            self.cause, self._cause_since = cause, time.monotonic()
            self._changed.notify_all()
        self.send_heartbeat()
        if cause.fatal:
            activity.job_is_lost.set()
            self.exit_policy.job_is_lost(cause)

    def close(self) -> None:
        """Say goodbye, so that the end of this process does not count as a death."""
        self.finished = self._leaving = True
        self.send_heartbeat()
        self.wait_until(lambda: self._closed, 2)

    def _watch(self) -> None:
        selector = selectors.PollSelector()
        selector.register(self._wakeup_reader, selectors.EVENT_READ)
        due, listening, said_bye = 0.0, False, False
        while not self.hub_is_gone or not self._leaving:
            if self._wire is not None and not listening:
                selector.register(self._wire, selectors.EVENT_READ)
                listening = True
            for key, _ in selector.select(max(0, due - time.monotonic())):
                if not isinstance(key.fileobj, Wire):
                    due = 0
                    if signal.SIGINT in self._wakeup_reader.recv(4096) and self._is_interruptible():
                        self._interrupted = self._interrupted or time.monotonic()
                elif not self._read(key.fileobj):
                    selector.unregister(key.fileobj)
            if time.monotonic() >= due:
                leaving = self._leaving
                if not said_bye:  # a thread that is inside torch while the interpreter ends would abort the process
                    self._beat()
                if leaving and not said_bye and self._wire is not None:
                    self._wire.send({"bye": True})
                said_bye = leaving
                hurried = self.cause is not None and not self.recovered
                due = time.monotonic() + min(self.limits.interval, _HURRIED_SECONDS if hurried else 60)
            # Rank zero stays until its hub has passed the goodbye on.
            if said_bye and (self.rank != 0 or self.hub_left or self._wire is None):
                self._set(_closed=True)
                if self.rank == 0:
                    return
        self._set(_closed=True)

    def _set(self, **flags: bool) -> None:
        with self._changed:
            vars(self).update(flags)
            self._changed.notify_all()

    def _read(self, wire: Wire) -> bool:
        messages = wire.receive()
        self._heard = time.monotonic()
        for message in messages or ():
            if "cause" in message:
                self.learn(Cause(**message["cause"]))
            elif "recovered" in message:
                self._set(recovered=True)
            elif "all_finished" in message:
                self._set(all_finished=True)
            elif "bye" in message:
                self._set(hub_left=True)
        if messages is None:
            if not (self.hub_left or self._leaving):
                self.learn(causes.died(0))
            self._set(hub_is_gone=True)
        return messages is not None

    def _beat(self) -> None:
        status = self.probe.look(
            longest_step=self.limits.silence + 1, launch=self.launch, working=self.working, finished=self.finished
        )
        if status.blocked:
            self._last_wait = status
        if self._wire is not None and not self.hub_is_gone:
            record: Message = asdict(status)
            if status.stack == self._sent_stack:
                del record["stack"]
            self._sent_stack = status.stack
            self._wire.send({"status": record}, may_drop=not status.finished)
        if self._leaving:
            return
        if self._interrupted is not None:
            self._check_interrupt(status)
        if self.cause is not None and not self.recovered:
            self._enforce(self.cause, status)
        elif self.rank != 0 and not self.hub_left:
            self._stand_in_for_hub(status)

    def _is_interruptible(self) -> bool:
        return signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def _check_interrupt(self, status: Status) -> None:
        """Python raises KeyboardInterrupt only once the call in progress returns, which a collective may never do."""
        since = time.monotonic() - (self._interrupted or 0)
        if since > 2:
            self._interrupted = None
            if status.still > 1 and self.working and self.cause is None:
                self.declare(causes.interrupted(self.rank))
                self.learn(causes.interrupted(self.rank))

    def _enforce(self, cause: Cause, status: Status) -> None:
        age = time.monotonic() - self._cause_since
        if not cause.fatal:  # the rank that raised may have caught it, but it has left those who wait for it
            stranded = self.working and self.launch == cause.launch and status.blocked >= GRACE_SECONDS
            if age >= GRACE_SECONDS and (stranded or (self.finished and self.told)):
                self.declare(replace(cause, fatal=True))
                self.learn(replace(cause, fatal=True))
            return
        # Rank zero waits longer: the others' end breaks its collective, so that it can leave by an exception.
        patience = 3.0 if self.rank == 0 else 0.5
        hopeless = min(age, status.still if cause.kind == "stuck" else status.blocked) >= patience
        if not (self.told or self.finished) and (hopeless or age >= GRACE_SECONDS):
            self.exit_policy.abandon(cause, self.rank)

    def _stand_in_for_hub(self, status: Status) -> None:
        """While rank zero does not answer, each rank speaks for itself."""
        silence = time.monotonic() - self._heard
        waited = min(silence, status.still if self.finished else status.blocked)
        if silence <= self.limits.silence:
            self._next_report = self.limits.report_after
        elif waited >= self.limits.timeout:
            cause = diagnosis.timed_out(self._own_job_state(status), self.limits)
            self.declare(cause)
            self.learn(cause)
        elif waited >= max(self._next_report, self.limits.report_after):
            self._next_report = 2 * waited
            announce(self._own_job_state(status if self.rank == 1 else replace(status, stack="")), self.limits)

    def _own_job_state(self, status: Status) -> JobState:
        if self._wire is None:
            return JobState(statuses={self.rank: status}, absent=[0], address=self._address)
        return JobState(statuses={self.rank: status}, silent={0: time.monotonic() - self._heard})
