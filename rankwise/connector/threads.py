"""Sharing a node's CPU cores among its ranks."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch

from rankwise.clusters import Layout

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_threads_at_import = torch.get_num_threads()


def threads_per_rank(env: Mapping[str, str], layout: Layout, *, cores: int, already_set: bool) -> int | None:
    """Each rank's share of the cores, or None where the user has chosen or there is nothing to share."""
    if layout.topology.local_size == 1 or already_set or any(env.get(name) for name in _THREAD_VARIABLES):
        return None
    if layout.cores is not None:  # the scheduler has divided them already
        return min(layout.cores, cores)
    return max(1, cores // layout.topology.local_size)


def threads_were_changed() -> bool:
    """Whether torch's thread count differs from its default, which torch does not record: it is a count of cores."""
    threads = torch.get_num_threads()
    return threads != _threads_at_import or threads not in _possible_defaults()


def _possible_defaults() -> set[int]:
    logical = os.cpu_count() or 1
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(logical))
    counts = {logical, len(usable)}
    with suppress(OSError):
        siblings = {
            cpu: Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
            for cpu in range(logical)
        }
        return counts | {len(set(siblings.values())), len({siblings[cpu] for cpu in usable if cpu in siblings})}
    return counts | {_threads_at_import}
