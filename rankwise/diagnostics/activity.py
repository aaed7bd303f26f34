"""What this rank is waiting in. The hot path only writes here; the watchdog reads it from its own thread."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager
from functools import cache


class Activity:
    """One thread's open operations, and how often it has entered each."""

    def __init__(self) -> None:
        self.open: list[Operation] = []
        self.entered: dict[Operation, int] = {}


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.activity = Activity()


_thread = _PerThread()

job_is_lost = threading.Event()
"""Set by the watchdog. A transport that can look up while it waits should then raise ``RankFailedError``."""


class Operation:
    __slots__ = ("name", "ranks", "sealed")

    def __init__(self, name: str, ranks: int | None, sealed: bool) -> None:
        self.name, self.ranks, self.sealed = name, ranks, sealed

    def __enter__(self) -> None:
        activity = _thread.activity
        activity.entered[self] = activity.entered.get(self, 0) + 1
        activity.open.append(self)

    def __exit__(self, *_: object) -> None:
        _thread.activity.open.pop()


@cache
def operation(name: str, ranks: int | None = None, *, sealed: bool = False) -> AbstractContextManager[None]:
    """Mark a stretch that every rank enters equally often, and in which this one may wait for the others.

    Args:
        name: What reports call it. Use a constant: each name is kept for good.
        ranks: The size of the group that enters it, if that may be a part of the job.
        sealed: Collectives inside pair up only with collectives inside an operation of the same name.
    """
    return Operation(name, ranks, sealed)


def current() -> Activity:
    return _thread.activity


def name_of(operations: list[Operation]) -> str:
    """The innermost operation and the sealed ones around it, as in "barrier in save_checkpoint"."""
    names = [each.name for each in operations if each.sealed or each is operations[-1]]
    return " in ".join(reversed(names))
