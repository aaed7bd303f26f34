"""A connection from each task to the driver.

Spark itself would bring back nothing before all tasks had ended, and no result above spark.driver.maxResultSize.
"""

from __future__ import annotations

import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import NamedTuple


class Hello(NamedTuple):
    """A task's first message: where Spark has put it."""

    partition: int
    executor: str
    """As ``host:port``."""
    cores: int
    gpus: list[str]

    @property
    def host(self) -> str:
        return self.executor.rpartition(":")[0].strip("[]") or self.executor


class Output(NamedTuple):
    stream: str
    text: str


class Listening(NamedTuple):
    """From rank zero, whose port the others are then told."""

    port: int | None


class Ended(NamedTuple):
    """The rank's process is gone. Without a status, the task went with it."""

    status: int | None


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    key: bytes = field(repr=False)

    def connect(self) -> Connection:
        with socket.create_connection((self.host, self.port), timeout=30) as opened:
            opened.settimeout(None)
            connection = Connection(opened.detach())
        answer_challenge(connection, self.key)
        deliver_challenge(connection, self.key)
        return connection


class Server:
    """The driver's end. It unpickles only what comes from a peer that knows this attempt's key."""

    def __init__(self, host: str, bind_address: str, hear: Callable[[Connection, object], None]) -> None:
        family = socket.AF_INET6 if ":" in bind_address else socket.AF_INET
        self._listener = socket.create_server((bind_address, 0), family=family, backlog=socket.SOMAXCONN)
        self.address = Address(host, self._listener.getsockname()[1], secrets.token_bytes(32))
        self._hear = hear
        self._peers: list[socket.socket] = []
        self._acceptor = threading.Thread(target=self._accept, name="rankwise-spark-accept", daemon=True)
        self._acceptor.start()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                self._peers.append(peer := self._listener.accept()[0])
                connection = Connection(peer.dup().detach())
                threading.Thread(target=self._read, args=(connection,), name="rankwise-spark-read", daemon=True).start()

    def _read(self, connection: Connection) -> None:
        with suppress(OSError, EOFError, AuthenticationError, AssertionError):
            deliver_challenge(connection, self.address.key)
            answer_challenge(connection, self.address.key)
            while True:
                self._hear(connection, connection.recv())
        self._hear(connection, Ended(None))

    def close(self) -> None:
        """Each task then ends its rank."""
        for each in (self._listener, *self._peers):
            with suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)  # which also wakes the thread that waits on it
