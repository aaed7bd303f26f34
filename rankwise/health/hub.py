"""The thread in rank zero that hears every rank's heartbeat, reports waits and names a job's first cause."""

from __future__ import annotations

import os
import re
import secrets
import selectors
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace

from rankwise.diagnostics import causes
from rankwise.diagnostics.causes import Cause
from rankwise.health import diagnosis
from rankwise.health.diagnosis import JobState, Limits
from rankwise.health.probe import Status
from rankwise.health.wire import Message, Wire, private, signal_on_input

# News of a fault races with its consequences, so each kind waits this long for a better one. The best comes first.
_SECONDS_TO_AWAIT_BETTER = {"died": 0.3, "stuck": 0.0, "raised": 0.03, "echo": 1.5}
_PAUSE_SECONDS_A_RANK, _LONGEST_PAUSE_SECONDS = 2e-4, 0.2
_TIMED_OUT = re.compile(r"timed? ?out|waited", re.IGNORECASE)


class Hub:
    def __init__(self, listener: socket.socket, limits: Limits, address: str) -> None:
        self.limits = self._reviewed_under = limits
        self.port: int = listener.getsockname()[1]
        self.token = secrets.token_hex(16)
        self._listener, self._address = private(listener), address
        self._selector = selectors.PollSelector()  # an epoll set would be shared with forks
        self._selector.register(listener, selectors.EVENT_READ)
        self._ranks: dict[Wire, int] = {}
        self._alarms: list[Wire] = []
        self._strangers: set[Wire] = set()
        self._statuses: dict[int, Status] = {}
        self._last_waits: dict[int, Status] = {}
        self._heard: dict[int, float] = {}
        self._candidates: list[tuple[float, Cause]] = []
        self._cause: Cause | None = None
        self._recovered = self._all_finished = self._closed = False
        self._next_report = 0.0
        threading.Thread(target=self._serve, name="rankwise-hub", daemon=True).start()

    def _serve(self) -> None:
        reviewed = time.monotonic()
        while not self._closed:
            for key, _ in self._selector.select(0.01 if self._candidates else self.limits.interval / 2):
                if isinstance(key.fileobj, Wire):
                    self._read(key.fileobj)
                else:
                    with suppress(OSError):
                        self._selector.register(Wire(self._listener.accept()[0]), selectors.EVENT_READ)
            self._decide()
            now = time.monotonic()
            if now - reviewed > self.limits.silence:  # this process was the one that stood still
                self._heard, reviewed = dict.fromkeys(self._heard, now), now
            elif now - reviewed > self.limits.interval / 2:
                reviewed = now
                self._review()
            if len(self._statuses) == self.limits.world_size and not (self._candidates or self._cause or self._closed):
                # Each look passes over every connection, so let heartbeats gather.
                time.sleep(min(_LONGEST_PAUSE_SECONDS, _PAUSE_SECONDS_A_RANK * self.limits.world_size))
        self._listener.close()

    def _read(self, wire: Wire) -> None:
        messages = wire.receive()
        for message in messages or ():
            if wire in self._ranks:
                self._hear(wire, self._ranks[wire], message)
            elif wire not in self._strangers and not self._admit(wire, message):
                messages = None
                break
        if messages is None:
            self._selector.unregister(wire)
            wire.socket.close()
            rank = self._ranks.pop(wire, None)
            if rank is not None and not self._statuses[rank].finished:
                self._consider(causes.died(rank, last_seen=self._statuses[rank].line))

    def _admit(self, wire: Wire, hello: Message) -> bool:
        if not secrets.compare_digest(ascii(hello.get("token")), ascii(self.token)):
            return False
        if hello.get("alarm"):
            self._selector.unregister(wire)
            signal_on_input(wire.fileno(), os.getpid(), signal.SIGCONT)
            self._alarms.append(wire)
            return True
        if hello["rank"] in self._statuses or hello.get("world_size") not in (None, self.limits.world_size):
            self._strangers.add(wire)  # it is refused when it checks in, and its end is no rank's
            wire.send({"bye": True})
            return True
        rank = self._ranks[wire] = hello["rank"]
        self._statuses[rank], self._heard[rank] = Status(line="start-up"), time.monotonic()
        if self._cause is not None:
            wire.send({"cause": asdict(self._cause)})
        return True

    def _hear(self, wire: Wire, rank: int, message: Message) -> None:
        self._heard[rank] = time.monotonic()
        if "status" in message:
            message["status"].setdefault("stack", self._statuses[rank].stack)  # left out if unchanged
            status = self._statuses[rank] = Status(**message["status"])
            if status.still >= self.limits.timeout / 2 or status.blocked:
                self._last_waits[rank] = status
            wire.send({}, may_drop=True)
            if status.finished or self._cause is not None:
                self._announce_progress()
        if "failure" in message:
            self._consider(Cause(**message["failure"]))
        if "bye" in message and rank == 0:
            self._decide(at_once=True)
            self._tell_all({"bye": True})
            self._closed = True

    def _announce_progress(self) -> None:
        statuses, cause = self._statuses.values(), self._cause
        if len(statuses) < self.limits.world_size:
            return
        if not self._all_finished and all(status.finished for status in statuses):
            self._all_finished = True
            self._tell_all({"all_finished": True})
        pending = cause is not None and not cause.fatal and not self._recovered
        if cause and pending and all((each.launch, not each.working) > (cause.launch, False) for each in statuses):
            self._recovered = True
            self._tell_all({"recovered": cause.launch})

    def _consider(self, cause: Cause) -> None:
        known = self._cause
        if known is not None and known.fatal:
            return
        if known is not None and not cause.fatal and cause.launch <= known.launch:
            return
        latest = max(cause.launch, *(status.launch for status in self._statuses.values()))
        # A rank that exits by itself, or loses a peer, after an exception: the exception is still the cause.
        follows = (cause.status or 0) > 0 or cause.kind == "echo" or not self._recovered
        if known is not None and known.launch >= latest and follows:
            self._conclude(replace(known, fatal=True))
            return
        self._candidates.append((time.monotonic(), cause))

    def _decide(self, *, at_once: bool = False) -> None:
        if not self._candidates:
            return
        kinds = list(_SECONDS_TO_AWAIT_BETTER)
        since, best = min(self._candidates, key=lambda pair: kinds.index(pair[1].kind))
        if best.kind == "died":  # the launcher knows the exit status, and the hub where the rank was
            status = next((c.status for _, c in self._candidates if c.rank == best.rank and c.status), None)
            seen = self._statuses.get(best.rank or 0)
            best = causes.died(best.rank or 0, status, seen.line if seen and not seen.finished else "")
        if not (at_once or best.status or time.monotonic() - since >= _SECONDS_TO_AWAIT_BETTER[best.kind]):
            return
        echoes = {cause.rank: cause for _, cause in self._candidates if cause.kind == "echo" and cause.rank is not None}
        self._candidates = []
        self._conclude(self._explain(echoes) or best if best.kind == "echo" else best)

    def _explain(self, echoes: dict[int, Cause]) -> Cause | None:
        """The transport gave up before we did. Its ranks have moved on since, so go by where they last waited."""
        earlier = {rank: replace(self._last_waits[rank], finished=False) for rank in echoes if rank in self._last_waits}
        job = replace(self._job_state(), statuses=self._statuses | earlier)
        if any(_TIMED_OUT.search(cause.summary) for cause in echoes.values()):
            waited = max(job.waits().values(), default=0)
            return diagnosis.timed_out(job, self.limits) if waited >= self.limits.timeout / 4 else None
        if any(status.finished for status in job.statuses.values()):
            places = {
                rank: replace(self._statuses[rank], operation="a collective", line=cause.line)
                for rank, cause in echoes.items()
            }
            return diagnosis.left_early(replace(job, statuses=self._statuses | places), echoes)
        return None

    def _conclude(self, cause: Cause) -> None:
        self._cause, self._recovered = replace(cause, silent=tuple({*cause.silent, *self._job_state().silent})), False
        self._tell_all({"cause": asdict(self._cause)})
        if cause.fatal:
            for alarm in self._alarms:
                alarm.send({})

    def _tell_all(self, message: Message) -> None:
        for wire in self._ranks:
            wire.send(message)

    def _job_state(self) -> JobState:
        now = time.monotonic()
        quiet = {rank: now - self._heard[rank] for rank in self._ranks.values() if not self._statuses[rank].finished}
        return JobState(
            statuses=self._statuses,
            silent={rank: seconds for rank, seconds in quiet.items() if seconds > self.limits.silence},
            absent=[rank for rank in range(self.limits.world_size) if rank not in self._statuses],
            address=self._address,
        )

    def _review(self) -> None:
        if self._candidates or (self._cause is not None and (self._cause.fatal or not self._recovered)):
            return
        if self.limits != self._reviewed_under:  # the last heartbeats may tell of waits that an earlier launch allowed
            self._reviewed_under = self.limits
            self._statuses = {rank: replace(each, still=0, idle=0, blocked=0) for rank, each in self._statuses.items()}
        job = self._job_state()
        if (cause := diagnosis.verdict(job, self.limits)) is not None:
            self._conclude(cause)
            return
        waited = max(job.waits().values(), default=0)
        if waited < self.limits.report_after:
            self._next_report = 0
        elif waited >= self._next_report:
            self._next_report = 2 * waited
            announce(job, self.limits)


def announce(job: JobState, limits: Limits) -> None:
    is_timed = job.timed_waits(job.waits())
    outlook = f"The job ends after {limits.timeout:g} s (timeout=)." if is_timed else "The watchdog sets this no limit."
    say(f"rankwise: {diagnosis.report(job)}\n  Still waiting. {outlook}")


def say(text: str) -> None:
    with suppress(OSError, ValueError):  # a closed stream must not keep the job from ending
        sys.stderr.write(f"\n{text}\n")  # a progress bar leaves its line open
        sys.stderr.flush()
