"""Memory that the ranks of one host share, and a barrier inside it.

The segment is a memfd: it never has a name, so nothing else can open it by one and nothing is left after a crash.
Ranks meet through POSIX semaphores, which order memory on every architecture and sleep rather than spin.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import platform
import sys
import time
from functools import cache
from pathlib import Path
from typing import Any

from rankwise.accelerators.cpu import usable_cores
from rankwise.collectives.base import Collective
from rankwise.diagnostics.activity import job_is_lost, waiting
from rankwise.errors import RankFailedError

_SEMAPHORE_BYTES = 128  # more than any libc's sem_t, and a cache line of its own
_SPIN_SECONDS = 300e-6  # about what waking from a sleep would cost a few times over
_LOOK_AROUND_SECONDS = 0.25
_GRACE_SECONDS = 3.0


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.sem_init.argtypes = (ctypes.c_void_p, ctypes.c_int, ctypes.c_uint)
    libc.sem_post.argtypes = libc.sem_trywait.argtypes = (ctypes.c_void_p,)
    libc.sem_timedwait.argtypes = (ctypes.c_void_p, ctypes.c_void_p)
    return libc


class Segment:
    """``payload`` is the same memory on every rank. What a rank wrote before ``meet()``, all can read after it."""

    def __init__(self, memory: mmap.mmap, rank: int, pids: list[int], timeout: float) -> None:
        self.rank, self.size = rank, len(pids)
        self.payload = memoryview(memory)[_semaphores_bytes(self.size) :]
        self.spins = self.size <= usable_cores()
        self._pids = pids
        self.timeout = timeout
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))

        def semaphore(round_: int, owner: int) -> int:
            return base + (round_ * self.size + owner % self.size) * _SEMAPHORE_BYTES

        # A dissemination barrier: in round k, signal the rank 2**k ahead and wait for the one 2**k behind.
        self._rounds = [(semaphore(k, rank + 2**k), semaphore(k, rank)) for k in range(_round_count(self.size))]

    @classmethod
    def open(cls, peers: Collective, payload_bytes: int, timeout: float) -> Segment | None:
        """Collective: a segment on every rank, or None on every rank where they cannot all share one."""
        total = _semaphores_bytes(peers.size) + payload_bytes
        host = host_identity()
        descriptor = _create(total) if peers.rank == 0 and host is not None else None
        try:
            hosts, pids, descriptors = zip(*peers.gather_objects((host, os.getpid(), descriptor)), strict=True)
            if descriptors[0] is None or len(set(hosts)) > 1:
                return None
            memory = _map(f"/proc/{pids[0]}/fd/{descriptors[0]}", total)
            segment = None if memory is None else cls(memory, peers.rank, list(pids), timeout)
            ready = segment is not None and all(_libc().sem_init(own, 1, 0) == 0 for _, own in segment._rounds)
            return segment if peers.reduce(int(ready), "min") else None
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def meet(self) -> None:
        libc = _libc()
        for ahead, own in self._rounds:
            libc.sem_post(ahead)
            if libc.sem_trywait(own) != 0:
                with waiting:
                    self._wait(own)

    def _wait(self, semaphore: int) -> None:
        libc, start = _libc(), time.monotonic()
        while self.spins and time.monotonic() - start < _SPIN_SECONDS:
            if libc.sem_trywait(semaphore) == 0:
                return
        looks = looks_with_a_peer_gone = 0
        while True:
            until = _Timespec(*divmod(time.time_ns() + int(_LOOK_AROUND_SECONDS * 1e9), 10**9))
            if libc.sem_timedwait(semaphore, ctypes.byref(until)) == 0:
                return
            if (code := ctypes.get_errno()) not in (errno.ETIMEDOUT, errno.EINTR):
                raise OSError(code, os.strerror(code))
            if job_is_lost.is_set():
                raise RankFailedError(f"The job ended while rank {self.rank} was waiting for the others.")
            gone = [rank for rank, pid in enumerate(self._pids) if not _is_alive(pid)]
            looks_with_a_peer_gone += bool(gone)
            # Not at once: a peer may have left after its last collective, which a slower one is still passing on.
            if looks_with_a_peer_gone * _LOOK_AROUND_SECONDS > _GRACE_SECONDS:
                raise RankFailedError(f"rank {gone[0]} ended while rank {self.rank} was waiting for it.", gone[0])
            looks += code == errno.ETIMEDOUT  # not the clock, which runs on while the job is suspended
            if looks * _LOOK_AROUND_SECONDS > self.timeout:
                raise RankFailedError(f"rank {self.rank} waited {self.timeout:g} s for the others in a collective.")


def _round_count(size: int) -> int:
    return (size - 1).bit_length()


def _semaphores_bytes(size: int) -> int:
    return _round_count(size) * size * _SEMAPHORE_BYTES


def host_identity() -> tuple[str, ...] | None:
    """Equal for processes that see each other's pids and lay semaphores out alike. None where we cannot share."""
    if sys.platform != "linux" or sys.maxsize < 2**32 or not hasattr(os, "memfd_create"):
        return None
    try:
        if os.readlink("/proc/self") != str(os.getpid()):  # /proc belongs to another pid namespace
            return None
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot, platform.node(), os.readlink("/proc/self/ns/pid"), *platform.libc_ver()
    except OSError:
        return None


def _create(size: int) -> int | None:
    try:
        descriptor = os.memfd_create("rankwise")
    except OSError:
        return None
    try:
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, size)  # short of memory, fail now and not with SIGBUS in a step
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def _map(path: str, size: int) -> mmap.mmap | None:
    try:
        with open(path, "r+b") as file:
            return mmap.mmap(file.fileno(), size)
    except (OSError, ValueError):
        return None


def _is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in ("Z", "X")
    except OSError:
        return False
