"""Copies of Python stacks, innermost frame first, that stay valid while their thread runs on."""

from __future__ import annotations

import gc
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, compress, starmap, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Frame(NamedTuple):
    module: str
    code: CodeType
    offset: int
    line: int


_read = attrgetter("f_globals", "f_code", "f_lasti", "f_lineno")
_call = methodcaller("__call__")


def of_caller() -> list[Frame]:
    return [_frame(*_read(frame)) for frame, _ in traceback.walk_stack(sys._getframe(1))]


def of_error(error: BaseException) -> list[Frame]:
    lines = reversed(list(traceback.walk_tb(error.__traceback__)))
    return [_frame(*_read(frame))._replace(line=line or 0) for frame, line in lines]


def of_thread(thread: int) -> list[Frame]:
    """Another thread's stack. Empty if it has ended.

    That thread must not run during the walk. Python 3.11 can collect garbage inside ``f_back`` and
    ``sys._current_frames``; a finalizer then releases the GIL, the frame returns, and the process crashes or
    deadlocks. Holding a frame would also keep its tensors alive, and free them on this thread.
    """
    live: list[FrameType] = []
    copied: list[tuple[Any, ...]] = []
    innermost = map(methodcaller("get", thread), _result_of(sys._current_frames))
    callers = map(attrgetter("f_back"), live)  # follows the list as it grows
    _run_uninterrupted(
        partial(live.extend, takewhile(bool, chain(innermost, callers))),
        partial(copied.extend, map(_read, live)),
        live.clear,
    )
    return list(starmap(_frame, copied))


def _run_uninterrupted(*steps: Callable[[], object]) -> None:
    """Run functions that are written in C, with no collection and no other thread in between.

    Threads switch only between bytecodes, and none runs here, except in an audit hook. So no other thread sees the
    collector off, passes that on to a fork, or has its own ``gc.disable()`` undone.
    """
    if sys.version_info >= (3, 12):  # which also collects only between bytecodes
        deque(map(_call, steps), maxlen=0)
        return
    was_collecting: list[bool | None] = []
    pause = partial(was_collecting.extend, chain(_result_of(gc.isenabled), _result_of(gc.disable)))
    resume = compress([gc.enable], was_collecting)
    try:
        deque(map(_call, chain([pause, *steps], resume)), maxlen=0)
    finally:
        deque(map(_call, resume), maxlen=0)  # used up already, unless a step raised


def _result_of(function: Callable[[], T]) -> Iterator[T]:
    """Calls ``function`` once the item is asked for."""
    return starmap(function, [()])


def _frame(names: dict[str, Any], code: CodeType, offset: int, line: int | None) -> Frame:
    return Frame(str(names.get("__name__", "")), code, offset, line or 0)
