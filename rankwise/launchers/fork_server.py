"""A clean process that has imported torch once, and forks a rank on request.

multiprocessing's own server is shared with the user's pools, keeps the streams and the environment of its first
use, and lives on while it is importing, even if its caller is killed.
"""

from __future__ import annotations

import atexit
import gc
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from rankwise.errors import RankFailedError
from rankwise.health.wire import private
from rankwise.launchers import fd_transfer
from rankwise.launchers.parent_pipe import ParentPipe

_NUMBER = struct.Struct("q")
_MOST_DESCRIPTORS = 16
# Signals to the whole process group are for the ranks. The collector would scan torch's objects again and again.
_PROGRAM = """\
import sys; sys.path[:] = sys.argv[2:]; __name__ = "__rankwise_server__"
import gc, signal as s; gc.disable()
s.pthread_sigmask(s.SIG_BLOCK, s.valid_signals() - {s.SIGCHLD, s.SIGTSTP, s.SIGTTIN, s.SIGTTOU, s.SIGCONT})
from rankwise.launchers.fork_server import serve; serve(int(sys.argv[1]))
"""


class ServedProcess:
    """The part of ``multiprocessing.Process`` that a launcher uses."""

    def __init__(self, news: int) -> None:
        self.sentinel = news
        self._status: int | None = None
        self.pid = self._read()

    @property
    def exitcode(self) -> int | None:
        watched = select.poll()
        watched.register(self.sentinel, select.POLLIN)
        if self._status is None and watched.poll(0):
            self._status = self._read()
        return self._status

    def close(self) -> None:
        os.close(self.sentinel)

    def _read(self) -> int:
        data = os.read(self.sentinel, _NUMBER.size)
        if not data:
            self._status = 1
            raise RankFailedError("The server that forks the ranks has ended. Any error of its own is printed above.")
        return int(_NUMBER.unpack(data)[0])


class _Server:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.requests, far_end = socket.socketpair()
        private(self.requests)
        self._parent_pipe = ParentPipe()
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        with far_end:
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-c", _PROGRAM, str(far_end.fileno()), *search_path()],
                pass_fds=(far_end.fileno(), self._parent_pipe.far_end),
                stdin=subprocess.DEVNULL,
                # Otherwise a library that asks for CUDA on import would make it unusable in every fork.
                env=os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
            )
        self._parent_pipe.kill_on_close(self.process.pid)
        atexit.register(self._stop)

    def _stop(self) -> None:
        if self.owner == os.getpid():
            self.process.kill()
            self.process.wait()
            self._parent_pipe.close()
            self.requests.close()


_servers: dict[int, _Server] = {}  # by process id: all launches share the seconds of its imports
_starting = threading.Lock()


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def start() -> _Server:
    """Returns at once, while the server imports."""
    with _starting:
        server = _servers.get(os.getpid())
        if server is None or server.process.poll() is not None:
            server = _servers[os.getpid()] = _Server()
        return server


def fork(modules: Sequence[str], descriptors: Sequence[int]) -> ServedProcess:
    """Have the server import ``modules``, then run ``worker.run_spawned(*descriptors)`` in a fork."""
    news, far_end = os.pipe()
    try:
        with fd_transfer.scratch_file() as order, open(far_end, "wb"):
            order.write(json.dumps({"modules": modules, "path": search_path()}).encode())
            order.seek(0)
            socket.send_fds(start().requests, [b"\0"], [order.fileno(), far_end, *descriptors])
        return ServedProcess(news)
    except BaseException:
        os.close(news)
        raise


def serve(descriptor: int) -> NoReturn:
    from rankwise.launchers.worker import run_spawned

    requests = socket.socket(fileno=descriptor)
    alarm, bell = socket.socketpair()
    bell.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(bell.fileno())
    watched = select.poll()
    for each in (requests, alarm):
        watched.register(each, select.POLLIN)
    children: dict[int, int] = {}
    tried: set[str] = set()
    while True:
        if any(ready == alarm.fileno() for ready, _ in watched.poll()):
            alarm.recv(4096)
            _report_exits(children)
            continue
        data, descriptors, _, _ = socket.recv_fds(requests, 1, _MOST_DESCRIPTORS)
        if not data:
            os._exit(0)
        order, news, *handed_on = descriptors
        for received in descriptors:
            os.set_inheritable(received, False)
        _preload(order, tried)
        if (pid := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for each in (requests, alarm, bell):
                each.close()
            for pipe in (news, *children.values()):
                os.close(pipe)
            gc.enable()
            run_spawned(*handed_on)
        children[pid] = news
        _tell(news, pid)
        for received in handed_on:
            os.close(received)


def _preload(descriptor: int, tried: set[str]) -> None:
    with open(descriptor, "rb") as file:
        order = json.load(file)
    sys.path[:] = order["path"]
    for name in order["modules"]:
        if name not in tried:
            tried.add(name)
            with suppress(Exception):  # a rank that needs the module meets the error again, and reports it
                import_module(name)
    _keep_operators_at_exit()
    gc.freeze()  # so that the ranks' collections copy none of these pages
    sys.stdout.flush()


def _keep_operators_at_exit() -> None:
    """Or each rank would spend a fifth of a second taking torch's operators out of a process that is about to end."""
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        if (call := finalizer.peek()) and getattr(call[1], "__module__", "") == "torch.library":
            finalizer.atexit = False


def _report_exits(children: dict[int, int]) -> None:
    for pid in list(children):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            _tell(children[pid], os.waitstatus_to_exitcode(status))
            os.close(children.pop(pid))


def _tell(news: int, number: int) -> None:
    with suppress(BrokenPipeError):
        os.write(news, _NUMBER.pack(number))
