"""When glibc hands freed CPU tensors back to the system. With another C library, all of this does nothing.

glibc serves blocks of up to 32 MiB from its heap. The holes that aligned blocks leave there are just too small for the
next block of the same size, so a rank that gathers and frees one layer after another comes to hold them all.
"""

import ctypes
import platform
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import psutil
from torch import Tensor

_LARGEST_BLOCK_BYTES = 32 * 2**20
_SECONDS_BETWEEN_LOOKS = 0.02
_TOLERATED_GROWTH = 1.1


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim() -> None:
    """Return the pages of the blocks that are free now."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


def topmost(tensors: Iterable[Tensor]) -> object:
    """Hold on to this, and the heap keeps the pages of ``tensors`` when they are freed, since it shrinks from its top.

    That spares a page fault for every 4 KiB of tensors that are made anew in each step.
    """
    in_heap = (storage for each in tensors if (storage := each.untyped_storage()).nbytes() < _LARGEST_BLOCK_BYTES)
    return max(in_heap, key=lambda storage: storage.data_ptr(), default=None)


@contextmanager
def kept_small() -> Iterator[None]:
    """Inside, a thread trims the heap whenever the process outgrows the most that it has needed.

    Returning every block as it is freed, as ``MALLOC_MMAP_THRESHOLD_`` does, costs far more page faults.
    """
    if _glibc() is None:
        yield
        return
    process, ended = psutil.Process(), threading.Event()

    def own_bytes() -> int:
        memory = process.memory_info()
        return int(memory.rss - memory.shared)

    def watch() -> None:
        needed = 0
        while not ended.wait(_SECONDS_BETWEEN_LOOKS):
            if own_bytes() > _TOLERATED_GROWTH * needed:
                trim()
                needed = max(needed, own_bytes())

    thread = threading.Thread(target=watch, name="rankwise-heap", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        trim()
