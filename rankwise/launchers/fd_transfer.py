"""Objects of any size in files without a name, which processes hand to each other as descriptors."""

from __future__ import annotations

import io
import os
import tempfile
from typing import IO, TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


def scratch_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # containers keep both /tmp and /dev/shm small
        return open(os.memfd_create("rankwise"), "w+b")
    return tempfile.TemporaryFile()


def pack(value: object, descriptor: int) -> None:
    """Copies tensors. multiprocessing's own pickler would make the ranks share them, weights included."""
    with open(descriptor, "wb", closefd=False) as file:
        torch.save(value, file, pickle_protocol=4)  # the default has no room for an object of 4 GB


def unpack(descriptor: int, span: tuple[int, int] | None = None) -> Any:
    start, end = span or (0, os.fstat(descriptor).st_size)
    return torch.load(io.BufferedReader(Window(descriptor, start, end)), map_location="cpu", weights_only=False)


class Window(io.RawIOBase):
    """A stretch of a file, with a position of its own: processes that inherit a descriptor share its position."""

    def __init__(self, descriptor: int, start: int, end: int) -> None:
        self._descriptor, self._start, self._size, self._position = descriptor, start, end - start, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        room = memoryview(buffer)[: max(0, min(self._size - self._position, 2**30))]
        count = os.preadv(self._descriptor, [room], self._start + self._position)
        self._position += count
        return count
