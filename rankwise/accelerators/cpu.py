"""Ranks as processes on the CPU."""

import math
import os
from pathlib import Path

import psutil
import torch

from rankwise.accelerators.base import Accelerator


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
