"""Whole tensors for a model that no rank has the memory for.

Each is mapped from a file in Python's temporary folder. It is an ordinary tensor whose pages the kernel reads on demand
and may drop again, and its file's space is freed with it.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TypeGuard

import torch
from torch import Tensor, nn
from xxhash import xxh3_128_hexdigest

from rankwise.accelerators import heap
from rankwise.containers import copy_to_cpu
from rankwise.rank_zero import rank_zero_warn

_SMALLEST_BYTES = 2**17
_SPARE_BYTES = 2**24  # for a checkpoint's other entries
_MOST_FILES = 10_000  # Linux allows a process 65,530 mappings
_BYTES_BETWEEN_TRIMS = 2**25


def is_plain(tensor: object) -> TypeGuard[Tensor]:
    """Whether its values are just a stretch of memory."""
    if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, nn.Parameter):
        return False
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def is_worth_a_file(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.nbytes >= _SMALLEST_BYTES


def is_mapped(tensor: Tensor) -> bool:
    """True for ours and for those of safetensors, and for a few others whose memory torch did not allocate."""
    return is_plain(tensor) and tensor.is_cpu and not tensor.untyped_storage().resizable()


@contextmanager
def bytes_of(tensor: Tensor) -> Iterator[memoryview]:
    """Its values in order, without a copy if it is contiguous and on the CPU."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    yield memoryview((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))


def map_file(path: str, like: Tensor, *, shared: bool = False) -> Tensor:
    """Unless it is ``shared``, edits go to the process's own memory, a page at a time."""
    # A slice, or torch.multiprocessing would take the mapping for shared memory and send a file that is closed.
    storage = torch.UntypedStorage.from_file(path, shared, like.nbytes)[:]
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(storage).view(like.shape)


class Scratch:
    """Leaves half of the disk's free space to checkpoints and logs. What does not fit goes into memory.

    Args:
        leaving: The size of a checkpoint that may be written to the same disk. If it fits there now, it still will.
    """

    def __init__(self, *, leaving: int = 0) -> None:
        free = _free_bytes()
        self._reserve = max(free // 2, min(leaving + _SPARE_BYTES, free) if 0 < leaving <= free else 0)
        self._room = free - self._reserve
        self._files = self._untrimmed = 0
        self._common: Path | None = None
        self.bytes_in_memory = 0

    def __enter__(self) -> Scratch:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with suppress(OSError):  # removing a name harms nobody, so this also clears what a killed job has left
            for file in self._common.iterdir() if self._common else ():
                file.unlink(missing_ok=True)
        if self.bytes_in_memory >= 1e6 and failure is None:
            rank_zero_warn(
                f"{self.bytes_in_memory / 1e6:.0f} MB of whole tensors are in a rank's own memory, because they could "
                f"not be mapped from {tempfile.gettempdir()}. That needs Linux, and room for them and a checkpoint: "
                "set TMPDIR to a folder on a larger disk."
            )

    def copy(self, tensor: Tensor, *, writable: bool = False) -> Tensor:
        """A copy on the CPU. The edits of a ``writable`` one go to its file too, and a forked process shares them."""
        if is_worth_a_file(tensor):
            with suppress(RuntimeError), self.nameless_file(tensor) as path:
                if path is not None:
                    return map_file(path, tensor, shared=writable)
        return self.copy_in_memory(tensor)

    def common_copy(self, tensor: Tensor) -> Tensor:
        """A copy whose file serves all ranks of the host that copy the same values at about the same time.

        They find it by the hash of the values, and so need not call this in step, or at all.
        """
        if is_worth_a_file(tensor) and sys.platform == "linux":
            import fcntl

            with suppress(OSError, RuntimeError), bytes_of(tensor) as values:
                self._common = self._common or _own_folder()
                with open(self._common / xxh3_128_hexdigest(values), "a+b") as file:
                    fcntl.lockf(file, fcntl.LOCK_EX)  # unlike flock's, it ends when the file is closed, though mapped
                    if os.fstat(file.fileno()).st_size == len(values) or self._write(values, file):
                        self._note_copied(tensor)
                        return map_file(_path_of(file), tensor)
        return self.copy_in_memory(tensor)

    def copy_in_memory(self, tensor: Tensor) -> Tensor:
        self.bytes_in_memory += tensor.nbytes if is_worth_a_file(tensor) else 0
        return copy_to_cpu(tensor)

    @contextmanager
    def nameless_file(self, tensor: Tensor) -> Iterator[str | None]:
        """A path to its values, which the host's other ranks can open too. None if there is no room."""
        with ExitStack() as files:
            path = None
            with suppress(OSError), bytes_of(tensor) as values:
                file = files.enter_context(tempfile.TemporaryFile(prefix="rankwise-"))
                path = _path_of(file) if self._write(values, file) else None
            self._note_copied(tensor)
            yield path

    def _write(self, values: memoryview, file: IO[bytes]) -> bool:
        if self._files >= _MOST_FILES or len(values) > min(self._room, _free_bytes() - self._reserve):
            return False
        file.truncate(0)  # a writer that was killed may have left a part
        file.write(values)
        file.flush()
        self._files, self._room = self._files + 1, self._room - len(values)
        return True

    def _note_copied(self, tensor: Tensor) -> None:
        """The originals are freed one after another, and glibc may keep them all."""
        self._untrimmed += tensor.nbytes
        if self._untrimmed >= _BYTES_BETWEEN_TRIMS:
            self._untrimmed = 0
            heap.trim()


def _path_of(file: IO[bytes]) -> str:
    return f"/proc/{os.readlink('/proc/self')}/fd/{file.fileno()}"


def _free_bytes() -> int:
    try:
        return shutil.disk_usage(tempfile.gettempdir()).free if sys.platform == "linux" else 0
    except OSError:
        return 0


def _own_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"rankwise-tensors-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise PermissionError(f"Others can write to {folder}")
    return folder
