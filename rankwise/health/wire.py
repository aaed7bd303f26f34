"""The watchdog's connections: lines of JSON, and descriptors that signal a process even while it is stopped."""

from __future__ import annotations

import fcntl
import json
import os
import socket
import threading
import weakref
from contextlib import suppress
from typing import Any, Protocol, TypeVar

Message = dict[str, Any]
_LONGEST_LINE = 4 * 2**20


class _Closeable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=_Closeable)
_private: weakref.WeakSet[_Closeable] = weakref.WeakSet()  # a fork handler takes no arguments


def private(resource: C) -> C:
    """Close ``resource`` in forks. A loader's worker would keep it open, and so hide this process's death."""
    _private.add(resource)
    return resource


def _close_in_fork() -> None:
    for resource in list(_private):
        with suppress(OSError):
            resource.close()
    _private.clear()


os.register_at_fork(after_in_child=_close_in_fork)


def signal_on_input(descriptor: int, pid: int, number: int) -> None:
    """Have Linux send ``pid`` a signal when data arrives at ``descriptor``, or when its other end closes."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, number)
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, pid)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_ASYNC)


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = private(connection)
        connection.settimeout(1)  # a stopped peer must not hold up the sender
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sending = threading.Lock()
        self._unsent = self._received = b""

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Message, *, may_drop: bool = False) -> None:
        """Never raises: a lost peer shows when reading. ``may_drop`` keeps heartbeats from piling up behind one."""
        with self._sending, suppress(OSError):
            if not (may_drop and self._unsent):
                self._unsent += json.dumps(message, separators=(",", ":")).encode() + b"\n"
            while self._unsent:
                self._unsent = self._unsent[self.socket.send(self._unsent) :]

    def receive(self) -> list[Message] | None:
        """The messages that are complete, or None if the peer is gone or is no rank. Call it when data is ready."""
        try:
            data = self.socket.recv(2**16)
            *lines, self._received = (self._received + data).split(b"\n")
            messages = [json.loads(line) for line in lines]
        except (OSError, ValueError, RecursionError):
            return None
        sound = data and len(self._received) < _LONGEST_LINE and all(isinstance(each, dict) for each in messages)
        return messages if sound else None
