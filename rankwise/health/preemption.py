"""Stopping at a step boundary when the job is told to."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from rankwise.checkpoints import lineage
from rankwise.collectives.control import PREEMPTED, Control, Flag
from rankwise.health.requeue import requeue
from rankwise.options import Options, stop_signals
from rankwise.plan import Plan

# Signals belong to the process, and its ranks may be threads.
_listeners: list[Control] = []
_unheard: set[Flag] = set()


class Preempted(SystemExit):
    """Ends every rank of a job that has stopped in good order after a signal. ``code`` is 128 plus its number."""


def preempted(flags: Flag, options: Options) -> Preempted:
    requeued_by = options.requeue_signal if flags & Flag.REQUEUE else None
    return Preempted(128 + int(requeued_by or signal.SIGTERM))


def request(flag: Flag) -> None:
    """Tell this process's ranks to stop, or those of its next launch. Safe in a signal handler, and in any thread."""
    if not _listeners:
        _unheard.add(flag)
    for control in _listeners:
        control.request(flag)


@contextmanager
def catching(options: Options) -> Iterator[None]:
    """Turn the signals into flags for this process's ranks. Does nothing off the main thread, where Python cannot."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {int(number): signal.getsignal(number) for number in stop_signals(options)}
    owner = os.getpid()

    def note(number: int, frame: FrameType | None) -> None:
        if os.getpid() != owner and number == signal.SIGTERM:  # a fork, such as a Pool's worker, must still terminate
            signal.signal(number, previous[number] or signal.SIG_DFL)
            signal.raise_signal(number)
            return
        request(Flag.REQUEUE if number == options.requeue_signal else Flag.TERMINATE)
        handler = previous[number]
        if callable(handler) and handler is not signal.default_int_handler:
            handler(number, frame)

    for number in previous:
        signal.signal(number, note)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, previous)  # a launcher may have held them back until now
        yield
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) is note:  # else the user's code has set one of its own since
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def preemptible(control: Control, plan: Plan) -> Iterator[None]:
    """Entered on every rank around the user's work, once the ranks have joined.

    If the ranks agreed on a signal, the job is requeued once the work has saved and ended, and ``Preempted`` is raised.
    """
    with _listening(control), catching(plan.options):
        lineage.meet_agents(plan.layout, control.collective)
        try:
            yield
        except SystemExit as leaving:
            if not control.agreed & PREEMPTED or (leaving.code and not isinstance(leaving, Preempted)):
                raise
        except Exception:
            _keep_for_next_launch(control)  # the caller may go on, as the Tuner does
            raise
        if control.agreed & PREEMPTED:
            _wind_up(control)
            raise preempted(control.agreed, plan.options)
    # A signal after the last step: the work is done, and the other ranks may have left already.
    if control.requested & Flag.TERMINATE:
        raise preempted(Flag.TERMINATE, plan.options)
    _keep_for_next_launch(control)


def _keep_for_next_launch(control: Control) -> None:
    _unheard.update(flag for flag in (Flag.TERMINATE, Flag.REQUEUE) if flag in control.requested)


@contextmanager
def _listening(control: Control) -> Iterator[None]:
    _listeners.append(control)
    try:
        for flag in tuple(_unheard):
            _unheard.discard(flag)
            control.request(flag)
        yield
    finally:
        _listeners.remove(control)


def _wind_up(control: Control) -> None:
    collective = control.collective
    collective.barrier()  # every rank has finished saving
    if control.agreed & Flag.REQUEUE:
        if collective.rank == 0:
            requeue(os.environ)
        collective.barrier()  # a rank that left now could make its launcher kill rank zero
