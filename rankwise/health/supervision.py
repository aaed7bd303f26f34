"""What runs beside a rank while it works. One watchdog serves a process for as long as its job lasts."""

from __future__ import annotations

import atexit
import faulthandler
import json
import os
import resource
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import torch.distributed as dist

from rankwise.collectives.gloo_threads import await_idle_workers
from rankwise.collectives.rendezvous import Rendezvous, address_of, fetch, has_store, listen, open_store
from rankwise.collectives.torch_group import leave_world
from rankwise.diagnostics import causes
from rankwise.diagnostics.activity import job_is_lost, operation
from rankwise.errors import RankFailedError
from rankwise.health.diagnosis import Limits
from rankwise.health.hub import Hub
from rankwise.health.preemption import Preempted
from rankwise.health.probe import Probe
from rankwise.health.watchdog import ExitPolicy, Watchdog
from rankwise.options import Options

_STDERR = 2  # a notebook's sys.stderr is no file
_ABORT_SECONDS = 2.0
_FILES_A_RANK = 8  # rank zero has connections to each rank for the store, the watchdog and every gloo group


@dataclass
class _Process:
    exit_policy: ExitPolicy = field(default_factory=ExitPolicy)
    watchdog: Watchdog | None = None
    hub: Hub | None = None
    hears_signals: bool = False
    earlier_error: BaseException | None = None
    """What ``sys.last_value`` held before the job, as it does in a notebook after any failed cell."""
    ended: object = None
    """Keeps the connections open until the process is gone, which is how other nodes learn that its port is free."""


_process = _Process()  # a job outlives its launches, and the exit handler has to find it


def set_exit_policy(exit_policy: ExitPolicy) -> None:
    """Called by the launcher of this process, before the work."""
    _process.exit_policy = exit_policy
    if _process.watchdog is not None:
        _process.watchdog.exit_policy = exit_policy


def current_exit_policy() -> ExitPolicy:
    return _process.exit_policy


def current_watchdog() -> Watchdog | None:
    return _process.watchdog


@contextmanager
def supervised(rendezvous: Rendezvous, options: Options) -> Iterator[None]:
    """Entered on every rank before it joins the others, and left when its work has returned or raised."""
    layout = rendezvous.layout
    if layout.topology.world_size == 1 or rendezvous.is_thread or layout.port is None:
        yield
        return
    limits = Limits(timeout=options.timeout, report_after=options.report_after, world_size=layout.topology.world_size)
    address = f"{address_of(layout)}:{layout.port}"
    is_new = _process.watchdog is None
    watchdog = _process.watchdog = _process.watchdog or Watchdog(
        layout.topology.rank, limits, address, _process.exit_policy
    )
    if is_new:
        _process.earlier_error = getattr(sys, "last_value", None)
        atexit.register(leave)
        allow_open_files(limits.world_size)
        if not faulthandler.is_enabled():  # after a crash, the last heartbeat is a second old and of one thread
            faulthandler.enable(_STDERR, all_threads=False)
    watchdog.limits, watchdog.probe = limits, Probe(limits.world_size)
    if _process.hub is not None:
        _process.hub.limits = limits
    if watchdog.working:  # a launch inside a launch
        watchdog.send_heartbeat()
        yield
        return
    _begin(watchdog)
    try:
        with _hearing_interrupts(watchdog):
            if is_new:
                _connect(watchdog, rendezvous, address)
            yield
    except BaseException as error:
        if is_orderly(error):
            raise
        own = causes.raised(error, watchdog.rank, watchdog.launch)
        cause = watchdog.first_cause(own)
        watchdog.told = True
        if own.kind != "echo" or cause.details == own.details:
            raise
        raise cause.error() from None
    else:
        # A stopped rank is woken so that it can end, and a short job may then run to its end within the grace period.
        if watchdog.lost and watchdog.lost.kind == "stuck":
            watchdog.told = True
            raise watchdog.lost.error()
    finally:
        watchdog.working = False
        watchdog.send_heartbeat()


def allow_open_files(world_size: int) -> None:
    """Linux's usual soft limit of 1,024 ends at a few hundred ranks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _FILES_A_RANK * world_size + 128
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def is_orderly(error: BaseException) -> bool:
    return isinstance(error, Preempted) or (isinstance(error, SystemExit) and not error.code)


def await_others() -> causes.Cause | None:
    """Stay until all have returned: what this rank has sent may still be on its way, and rank zero serves the store."""
    if (watchdog := _process.watchdog) is None:
        return None
    watchdog.finished = True
    watchdog.send_heartbeat()
    watchdog.wait_until(lambda: watchdog.all_finished or watchdog.lost or watchdog.hub_left)
    return watchdog.lost


def leave(error: BaseException | None = None) -> None:
    """End this process's part in the job. By default, ``error`` is the exception that ended the script, if any."""
    watchdog = _process.watchdog
    if watchdog is None:
        return
    uncaught = error or getattr(sys, "last_value", None)
    if uncaught is not None and uncaught is not _process.earlier_error and not watchdog.lost:
        known = watchdog.cause if watchdog.told else None
        cause = replace(known or causes.raised(uncaught, watchdog.rank, watchdog.launch), fatal=True)
        watchdog.first_cause(cause)
        watchdog.told = True
    watchdog.probe.keep_counts()
    watchdog.finished = True
    watchdog.send_heartbeat()
    try:
        _destroy_group(watchdog)
        await_idle_workers()
        _process.exit_policy.at_exit(watchdog)
    finally:
        watchdog.close()
        _process.ended, _process.watchdog, _process.hub = (watchdog, _process.hub), None, None
        job_is_lost.clear()


def _destroy_group(watchdog: Watchdog) -> None:
    """From a thread that can be left behind: NCCL waits here for its queue, and for ranks that may be gone."""
    failed = watchdog.cause is not None and (watchdog.cause.fatal or not watchdog.recovered)
    destroying = threading.Thread(target=leave_world, kwargs={"failed": failed}, name="rankwise-leave", daemon=True)
    try:
        destroying.start()
    except RuntimeError:  # Python 3.12 starts no thread in an exit handler
        leave_world(failed=failed)
        return
    deadline = time.monotonic() + (_ABORT_SECONDS if failed else watchdog.limits.timeout)
    while destroying.is_alive() and time.monotonic() < deadline:
        destroying.join(0.2)
        if watchdog.lost:
            deadline = min(deadline, time.monotonic() + _ABORT_SECONDS)


def _begin(watchdog: Watchdog) -> None:
    if watchdog.cause is not None and watchdog.cause.launch <= watchdog.launch:
        # Until every rank has left the launch that failed, our collectives could pair up with its last ones.
        watchdog.wait_until(lambda: watchdog.recovered or watchdog.lost, watchdog.limits.timeout)
        if watchdog.recovered and not watchdog.lost and watchdog.cause.launch <= watchdog.launch:
            watchdog.cause = None
    if watchdog.lost:
        watchdog.told = True
        raise RankFailedError(
            f"The ranks of this job are gone, so it cannot launch again. Go on with devices=1, or use "
            f"launcher='spawn', which starts new ranks for each call.\n{watchdog.lost.last_line}",
            watchdog.lost.rank,
        )
    watchdog.launch, watchdog.working = watchdog.launch + 1, True
    watchdog.send_heartbeat()


def _connect(watchdog: Watchdog, rendezvous: Rendezvous, address: str) -> None:
    layout = rendezvous.layout
    with operation("rendezvous"):
        if is_users := dist.is_initialized() and rendezvous.listener is None and not has_store(layout):
            store = dist.distributed_c10d._get_default_store()  # the user's own group may hold the port
        else:
            store = open_store(rendezvous, watchdog.limits.timeout)
        if watchdog.rank == 0 and (is_users or store.add("rankwise/hubs", 1) == 1):  # two may claim to be rank zero
            hub = _process.hub = Hub(listen(layout), watchdog.limits, address)
            store.set("rankwise/watchdog", json.dumps([hub.port, hub.token]))
        port, token = json.loads(fetch(store, "rankwise/watchdog"))
    try:
        watchdog.connect((address_of(layout), port), token)
    except OSError as error:
        watchdog.hub_left = True
        warnings.warn(
            f"rank {watchdog.rank} cannot reach the watchdog at {layout.address}:{port} ({error}), so reports will "
            "count it as missing. Let the nodes reach each other's ports.",
            stacklevel=1,
        )


@contextmanager
def _hearing_interrupts(watchdog: Watchdog) -> Iterator[None]:
    """Let the watchdog see Ctrl-C while this thread is inside a collective, unless an event loop has the hook."""
    if threading.current_thread() is threading.main_thread():
        previous = signal.set_wakeup_fd(watchdog.wakeup.fileno(), warn_on_full_buffer=False)
        _process.hears_signals = previous == -1
        if previous != -1:
            signal.set_wakeup_fd(previous)
    try:
        yield
    finally:
        _stop_hearing()


def _stop_hearing() -> None:
    if _process.hears_signals:
        _process.hears_signals = False
        with suppress(ValueError):
            signal.set_wakeup_fd(-1)


def _forget_in_fork() -> None:
    _stop_hearing()
    if job_is_lost.is_set():
        job_is_lost.clear()
    _process.exit_policy, _process.watchdog, _process.hub = ExitPolicy(), None, None


os.register_at_fork(after_in_child=_forget_in_fork)
