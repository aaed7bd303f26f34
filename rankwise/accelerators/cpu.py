"""Ranks as processes on the CPU."""

import ctypes
import math
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from rankwise.accelerators.base import Accelerator

_OMP_PAUSE_HARD = 2


class CPU(Accelerator):
    name = "cpu"
    virtual = True

    def count(self) -> int:
        return 1

    def device(self, index: int) -> torch.device:
        return torch.device("cpu")


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The cores that this process may use: its affinity mask, capped by a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = map(int, quota_file.read_text().split())
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cores
    return max(1, min(cores, math.ceil(quota / period)))


def usable_memory(limit_file: Path = Path("/sys/fs/cgroup/memory.max")) -> int:
    """The machine's memory in bytes, capped by a container's limit."""
    total: int = psutil.virtual_memory().total
    try:
        return min(total, int(limit_file.read_text()))
    except (OSError, ValueError):  # no cgroup, or a limit of "max"
        return total


def end_openmp_threads() -> None:
    """A fork has none of libgomp's threads, but waits for them for ever. They come back when they are next needed."""
    with suppress(OSError):
        mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
        for library in (path for path in mapped if "libgomp" in os.path.basename(path)):
            with suppress(OSError, AttributeError):
                ctypes.CDLL(library).omp_pause_resource_all(_OMP_PAUSE_HARD)
