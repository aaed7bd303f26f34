"""What this rank is waiting in. The hot path only writes here; the watchdog reads it from its own thread."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager, ContextDecorator
from functools import cache

from rankwise.diagnostics.stopwatch import COMPUTE, DATA, SAVING, WAITING, Stopwatch


class Activity:
    """One thread's open operations, how often it has entered each, and where its time has gone."""

    def __init__(self) -> None:
        self.open: list[Operation] = []
        self.entered: dict[Operation, int] = {}
        self.stopwatch = Stopwatch()
        self.rows = 0
        """The training rows that it has read."""


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.activity = Activity()


_thread = _PerThread()

job_is_lost = threading.Event()
"""Set by the watchdog. A transport that can look up while it waits should then raise ``RankFailedError``."""


class Operation:
    __slots__ = ("name", "phase", "ranks", "sealed")

    def __init__(self, name: str, ranks: int | None, sealed: bool, phase: int) -> None:
        self.name, self.ranks, self.sealed, self.phase = name, ranks, sealed, phase

    def __enter__(self) -> None:
        activity = _thread.activity
        activity.entered[self] = activity.entered.get(self, 0) + 1
        activity.open.append(self)
        if self.phase:
            activity.stopwatch.enter(self.phase)

    def __exit__(self, *_: object) -> None:
        activity = _thread.activity
        activity.open.pop()
        if self.phase:
            activity.stopwatch.leave()


class _Timed(ContextDecorator):
    def __init__(self, phase: int) -> None:
        self._phase = phase

    def __enter__(self) -> None:
        _thread.activity.stopwatch.enter(self._phase)

    def __exit__(self, *_: object) -> None:
        _thread.activity.stopwatch.leave()


loading, waiting = _Timed(DATA), _Timed(WAITING)
"""Mark a stretch or a function for the timings alone, so that ranks need not enter it equally often."""


@cache
def operation(
    name: str, ranks: int | None = None, *, sealed: bool = False, waits: bool = False
) -> AbstractContextManager[None]:
    """Mark a stretch that every rank enters equally often, and in which this one may wait for the others.

    Args:
        name: What reports call it. Use a constant: each name is kept for good.
        ranks: The size of the group that enters it, if that may be a part of the job.
        sealed: Collectives inside pair up only with collectives inside an operation of the same name.
        waits: It does nothing but communicate, so the timings count it as waiting.
    """
    return Operation(name, ranks, sealed, SAVING if name == "save_checkpoint" else WAITING if waits else COMPUTE)


def current() -> Activity:
    return _thread.activity


def name_of(operations: list[Operation]) -> str:
    """The innermost operation and the sealed ones around it, as in "barrier in save_checkpoint"."""
    names = [each.name for each in operations if each.sealed or each is operations[-1]]
    return " in ".join(reversed(names))
