"""Getting a new rank's output to wherever its caller's goes at this moment."""

from __future__ import annotations

import codecs
import gc
import io
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TextIO

_WRITERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_ARCHIVES = ("GzipFile", "BZ2File", "LZMAFile")


class StreamRelay:
    """A descriptor for one of the caller's streams. Where that is no file, as in a notebook, a pipe to be pumped."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.pipe: int | None = None
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
            if isinstance(stream, io.TextIOWrapper):
                self.descriptor = os.dup(stream.fileno())
                return
        self.pipe, self.descriptor = os.pipe()
        os.set_blocking(self.pipe, False)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def pump(self) -> bool:
        """Pass on some of what has been written. False if there was nothing."""
        with suppress(BlockingIOError):
            if self.pipe is not None and (data := os.read(self.pipe, 2**20)):
                with suppress(OSError, ValueError, AttributeError):
                    self._stream.write(self._decoder.decode(data))
                    self._stream.flush()
                return True
        return False

    def close(self) -> None:
        os.close(self.descriptor)
        if self.pipe is not None:
            self.pump()
            os.close(self.pipe)


def adopt(stdout: int, stderr: int) -> None:
    """In a rank: write there, a line at a time, so that little is lost if the rank is killed."""
    for name, descriptor, standard in (("stdout", stdout, 1), ("stderr", stderr, 2)):
        os.dup2(descriptor, standard)
        os.close(descriptor)
        stream = open(standard, "w", 1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)


def open_files() -> list[Any]:
    """The buffered files of this process, except those that were there when the collector was frozen."""
    return [each for each in gc.get_objects() if type(each) in _WRITERS or type(each).__name__ in _ARCHIVES]


def flush(files: Iterable[Any]) -> None:
    for file in sorted(files, key=lambda file: type(file) is not io.TextIOWrapper):
        with suppress(Exception):  # closed, or for reading
            if file.writable():
                file.flush()


def finish(files: list[Any]) -> None:
    """What the interpreter's own shutdown does to files that were never closed, without its second of teardown."""
    flush(files)
    for file in files:
        if type(file).__name__ in _ARCHIVES:
            with suppress(Exception):
                file.close()  # writes the trailer
    flush(files)
