"""The caller is the node's first rank, and the others run its script again."""

from __future__ import annotations

import atexit
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NoReturn

import torch.distributed as dist

from rankwise.clusters.membership import Membership, forget_other_jobs
from rankwise.clusters.torchelastic import TorchElastic
from rankwise.collectives.rendezvous import Rendezvous, reserve_for_own_ranks
from rankwise.diagnostics import causes
from rankwise.diagnostics.causes import Cause
from rankwise.environment import optional_int
from rankwise.errors import ConfigurationError
from rankwise.health import supervision
from rankwise.health.hub import say
from rankwise.health.watchdog import GRACE_SECONDS, ExitPolicy, Watchdog
from rankwise.health.wire import signal_on_input
from rankwise.launchers import command, fd_transfer, history
from rankwise.launchers.base import Launcher, T
from rankwise.launchers.parent_pipe import ParentPipe
from rankwise.options import stop_signals
from rankwise.plan import Plan

_SIBLING_FILES = "RANKWISE_SIBLING_FILES"
_ARRIVED = b"\1"


@dataclass(frozen=True)
class SiblingFiles:
    """The descriptors that a sibling inherits."""

    parent_pipe: int
    arrivals: int
    """A file in which each sibling marks, at its local rank, that it has reached the launch."""
    history: int | None
    spans: list[tuple[int, int]]

    @classmethod
    def read(cls) -> SiblingFiles:
        return cls(**json.loads(os.environ[_SIBLING_FILES]))


class Script(Launcher):
    def launch(self, plan: Plan, work: Callable[[Rendezvous], T]) -> T:
        membership = Membership.read(os.environ)
        if membership is None:
            return work(_lead(plan))
        if membership.pending:
            supervision.set_exit_policy(_Sibling(membership))
            os.environ.update(replace(membership, pending=False).variables())
        return work(Rendezvous(membership.layout))


def _lead(plan: Plan) -> Rendezvous:
    layout = plan.layout
    if isinstance(earlier := supervision.current_exit_policy(), _Leader):  # the previous job of a Hydra sweep
        if layout.topology.num_nodes > 1:
            raise ConfigurationError(
                "A Hydra sweep on several nodes cannot start new ranks for each job, since they would need a new port. "
                "Start the ranks with srun or torchrun, or pass launcher='spawn'."
            )
        earlier.retire()
        layout = replace(layout, port=None)
    forget_other_jobs(os.environ)
    _require_first_rank(plan)
    handed = history.for_siblings()
    rendezvous = reserve_for_own_ranks(layout)
    supervision.set_exit_policy(_Leader(plan, rendezvous, *handed))
    return rendezvous


def _require_first_rank(plan: Plan) -> None:
    """Any other would wait for a first rank that nobody starts, or train a second job beside that rank's."""
    local_rank, source = plan.layout.topology.local_rank, plan.cluster
    if plan.cluster == "local" and not TorchElastic().detect(os.environ):  # else the user has set torchrun aside
        local_rank, source = optional_int(os.environ, "LOCAL_RANK") or 0, "LOCAL_RANK"
    if local_rank:
        raise ConfigurationError(
            f"This process is about to start the node's other ranks, but {source} says that it is local rank "
            f"{local_rank}, and only local rank 0 may. If the variable LOCAL_RANK is left over, unset it. If something "
            "else starts each rank, it must set RANK, LOCAL_RANK and WORLD_SIZE as torchrun does, and a "
            "ClusterEnvironment must return True from creates_processes_externally."
        )


def sibling_processes() -> list[subprocess.Popen[bytes]]:
    """The other ranks of this node, if this process has started them."""
    leader = supervision.current_exit_policy()
    return list(leader._children.values()) if isinstance(leader, _Leader) else []


class _Leader(ExitPolicy):
    """Starts the node's other ranks, ends them when the job is lost, and exits last."""

    def __init__(
        self, plan: Plan, rendezvous: Rendezvous, history_file: int | None, spans: list[tuple[int, int]]
    ) -> None:
        self._rank = rendezvous.layout.topology.rank
        self._orderly = {0, *(128 + number for number in stop_signals(plan.options))}
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._parent_pipes: list[ParentPipe] = []
        self._lost_at: float | None = None
        self._retiring = False
        self._arrivals = fd_transfer.scratch_file()
        arguments, folder = command.rerun()
        for local_rank in range(1, rendezvous.layout.topology.local_size):
            layout = replace(rendezvous.layout, topology=rendezvous.layout.topology.sibling(local_rank))
            parent_pipe = ParentPipe()
            env = os.environ | Membership(plan.cluster, layout, pending=True).variables()
            env[_SIBLING_FILES] = json.dumps(
                vars(SiblingFiles(parent_pipe.far_end, self._arrivals.fileno(), history_file, spans))
            )
            inherited = [
                parent_pipe.far_end,
                self._arrivals.fileno(),
                *([] if history_file is None else [history_file]),
            ]
            child = subprocess.Popen(arguments, cwd=folder, env=env | {"PWD": folder}, pass_fds=inherited)
            parent_pipe.kill_on_close(child.pid)
            self._children[layout.topology.rank] = child
            self._parent_pipes.append(parent_pipe)
        self._watcher = threading.Thread(target=self._watch, name="rankwise-siblings", daemon=True)
        self._watcher.start()
        atexit.register(self._kill)  # for a launch that fails before it has a watchdog

    def job_is_lost(self, cause: Cause) -> None:
        self._lost_at = self._lost_at or time.monotonic()
        for parent_pipe in self._parent_pipes:
            parent_pipe.notify()  # ends those that have not joined yet, and tells the others that we are awake

    def at_exit(self, watchdog: Watchdog) -> None:
        try:
            self._watcher.join()
        except KeyboardInterrupt:
            self._kill()
            watchdog.learn(causes.interrupted(self._rank))
        if (cause := watchdog.lost) is not None:
            say(cause.last_line if watchdog.told else str(cause.error()))
            if not (watchdog.told or self._retiring):
                set_exit_status(1)

    def abandon(self, cause: Cause, rank: int) -> NoReturn:
        self._kill()
        super().abandon(cause, 0)

    def retire(self) -> None:
        self._retiring = True
        watchdog = supervision.current_watchdog()
        supervision.leave()
        supervision.set_exit_policy(ExitPolicy())
        self._kill()
        for parent_pipe in self._parent_pipes:
            parent_pipe.close()
        if dist.is_initialized():
            dist.destroy_process_group()
        if watchdog is not None and watchdog.lost and not watchdog.told:
            raise watchdog.lost.error()

    def _watch(self) -> None:
        running = dict(self._children)
        while running:
            time.sleep(0.05)
            if self._lost_at is not None and time.monotonic() - self._lost_at > GRACE_SECONDS + 1:
                self._kill()
            for rank, child in list(running.items()):
                if (status := child.poll()) is not None:
                    del running[rank]
                    self._note_exit(rank, status)

    def _note_exit(self, rank: int, status: int) -> None:
        watchdog = supervision.current_watchdog()
        cause = causes.died(rank, status)
        has_joined = os.pread(self._arrivals.fileno(), 1, rank - self._rank) == _ARRIVED
        if self._lost_at is not None or (status in self._orderly and has_joined):
            return
        if not has_joined:
            cause = replace(cause, kind="stuck", summary=f"{cause.summary} That was before it reached the launch.")
        if watchdog is None:  # an engine's own rendezvous is waiting for that rank
            self.abandon(cause, self._rank)
        watchdog.declare(cause)
        if not watchdog.wait_until(lambda: watchdog.lost, 3):
            watchdog.learn(cause)

    def _kill(self) -> None:
        self._lost_at = self._lost_at or time.monotonic()
        for child in self._children.values():
            child.kill()
        for child in self._children.values():
            with suppress(subprocess.TimeoutExpired):
                child.wait(GRACE_SECONDS)


class _Sibling(ExitPolicy):
    """Leaves the last word to its leader, and has it only if the leader cannot."""

    def __init__(self, membership: Membership) -> None:
        topology = membership.layout.topology
        self._leader, self._leader_pid = topology.sibling(0).rank, os.getppid()
        self._speaks = topology.local_rank == 1
        self._leader_knows = threading.Event()
        files = SiblingFiles.read()
        parent_pipe = files.parent_pipe
        os.pwrite(files.arrivals, _ARRIVED, topology.local_rank)
        del os.environ[_SIBLING_FILES]
        os.set_inheritable(parent_pipe, False)
        signal_on_input(parent_pipe, os.getpid(), signal.SIGCONT)  # from here on, there is time to say why we end
        threading.Thread(target=self._follow, args=(parent_pipe,), name="rankwise-parent", daemon=True).start()

    def at_exit(self, watchdog: Watchdog) -> None:
        if watchdog.lost:
            self._see_leader_out(watchdog.lost)

    def abandon(self, cause: Cause, rank: int) -> NoReturn:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        self._see_leader_out(cause)
        os._exit(1)

    def _see_leader_out(self, cause: Cause) -> None:
        if not self._leader_knows.wait(3) and self._speaks:
            if os.getppid() == self._leader_pid:  # it holds the GIL, so its own watchdog cannot run
                os.kill(self._leader_pid, signal.SIGKILL)
            self._leader_knows.wait(3)  # in vain: the thread that follows the leader ends us

    def _follow(self, parent_pipe: int) -> None:
        while os.read(parent_pipe, 1):
            self._leader_knows.set()
        watchdog = supervision.current_watchdog()
        if self._speaks:
            say(str((watchdog.lost if watchdog and watchdog.lost else causes.died(self._leader)).error()))
        os._exit(1)


def set_exit_status(status: int) -> None:
    """Set the exit status from an exit handler. ``os._exit`` would skip the other handlers, and lose buffered text."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(status), None)
