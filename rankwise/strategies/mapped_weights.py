"""Whole weights for a model that no rank has the memory for.

The ranks of a host map one nameless temporary file for each weight, copy on write. They get ordinary tensors whose
pages the kernel reads on demand and may drop again. The space is freed with the last tensor, even after a kill.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor

from rankwise.collectives import Collective
from rankwise.collectives.segment import host_identity
from rankwise.containers import copy_to_cpu
from rankwise.rank_zero import rank_zero_warn

_SMALLEST_MAPPED_BYTES = 2**20
_NO_FILE = -1


@contextmanager
def weights_on_cpu(collective: Collective, *, mapped: bool) -> Iterator[Callable[[Tensor], Tensor]]:
    """Gives a function that copies a weight which is the same on every rank. With ``mapped``, all is collective."""
    if not mapped:
        yield copy_to_cpu
        return
    files = _Files(collective)
    yield files.keep
    files.warn_of_copies()


class _Files:
    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        hosts, pids = zip(*collective.gather_objects((host_identity(), os.getpid())), strict=True)
        host = hosts[collective.rank]
        self._writer = hosts.index(host)
        self._descriptors = f"/proc/{pids[self._writer]}/fd"
        self._room = _room() if host is not None and self._writer == collective.rank else 0
        self._bytes_in_memory = 0

    def keep(self, whole: Tensor) -> Tensor:
        if whole.nbytes < _SMALLEST_MAPPED_BYTES:
            return copy_to_cpu(whole)
        mapped = None
        with ExitStack() as files:
            descriptor = int(self._collective.all_gather(self._write(whole, files))[self._writer])
            if descriptor != _NO_FILE:
                with suppress(RuntimeError):  # a hardened /proc hides other processes' files
                    mapped = _map(f"{self._descriptors}/{descriptor}", whole, shared=False)
            self._collective.barrier()  # the file must stay open until all have mapped it
        if mapped is None:
            self._bytes_in_memory += whole.nbytes
            return copy_to_cpu(whole)
        return mapped

    def warn_of_copies(self) -> None:
        if in_memory := self._collective.reduce(self._bytes_in_memory, "max"):
            rank_zero_warn(
                f"{in_memory / 1e6:.0f} MB of the whole weights are in the memory of each rank of a node, because they "
                f"could not be mapped from {tempfile.gettempdir()}. That needs Linux, and twice their size free: "
                "set TMPDIR to a folder on a larger disk."
            )

    def _write(self, whole: Tensor, files: ExitStack) -> int:
        if whole.nbytes > self._room:
            return _NO_FILE
        try:
            descriptor = files.enter_context(tempfile.TemporaryFile(prefix="rankwise-")).fileno()  # noqa: SIM115
            os.posix_fallocate(descriptor, 0, whole.nbytes)  # a full disk is an error here, and SIGBUS in the copy
            _map(f"{self._descriptors}/{descriptor}", whole, shared=True).copy_(whole)
        except (OSError, RuntimeError):
            return _NO_FILE
        self._room -= whole.nbytes
        return descriptor


def _room() -> int:
    """Half of the free space, since checkpoints and logs may need the same disk."""
    try:
        return shutil.disk_usage(tempfile.gettempdir()).free // 2
    except OSError:
        return 0


def _map(path: str, like: Tensor, *, shared: bool) -> Tensor:
    # A slice, or torch.multiprocessing would take the mapping for shared memory and send a file that is closed.
    storage = torch.UntypedStorage.from_file(path, shared, like.nbytes)[:]
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(storage).view(like.shape)
