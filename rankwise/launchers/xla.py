"""Several ranks in each process, as threads: a TPU v2 or v3 chip has two cores, and only one process can open it."""

from __future__ import annotations

import copy
import queue
import threading
import traceback
from dataclasses import replace
from functools import partial
from typing import Any

from rankwise.clusters.base import Topology
from rankwise.collectives.rendezvous import Rendezvous
from rankwise.errors import CheckpointError, ConfigurationError, RankFailedError
from rankwise.health.preemption import catching
from rankwise.launchers.base import Launcher, Work
from rankwise.plan import Plan


class Threads(Launcher):
    """Has ``processes`` start one process for each ``per_process`` ranks."""

    caller_is_rank = False

    def __init__(self, processes: Launcher, per_process: int) -> None:
        self._processes = processes
        self._per_process = per_process

    def launch(self, plan: Plan, work: Work) -> Any:
        ranks = plan.layout.topology
        topology = replace(
            ranks,
            rank=ranks.rank // self._per_process,
            world_size=ranks.world_size // self._per_process,
            local_size=ranks.local_size // self._per_process,
        )
        outer = replace(plan, layout=replace(plan.layout, topology=topology))
        return self._processes.launch(outer, partial(_run_threads, plan, work, self._per_process))


def _run_threads(plan: Plan, work: Work, count: int, process: Rendezvous) -> object:
    first = process.layout.topology.local_rank * count
    ranks = [plan.layout.topology.sibling(first + offset) for offset in range(count)]
    copies = [work, *(copy.deepcopy(work) for _ in ranks[1:])]
    ended: queue.SimpleQueue[tuple[Topology, object, BaseException | None]] = queue.SimpleQueue()

    def replica(rank: Topology, work: Work) -> None:
        listener = process.listener if rank.rank == 0 else None
        try:
            result = work(Rendezvous(replace(process.layout, topology=rank), listener, is_thread=True))
        except BaseException as error:
            ended.put((rank, None, error))
        else:
            ended.put((rank, result, None))
        threading.Event().wait()  # a thread's end would close its connections, which the others may still use

    with catching(plan.options):  # only the main thread can
        for rank, work in zip(ranks, copies, strict=True):
            threading.Thread(target=replica, args=(rank, work), name=f"rank {rank.rank}", daemon=True).start()
        results = {}
        for _ in ranks:
            rank, results[rank], error = ended.get()
            if isinstance(error, SystemExit | ConfigurationError | CheckpointError):
                raise error
            if error is not None:
                report = "".join(traceback.format_exception(error))
                raise RankFailedError(f"rank {rank.rank} failed:\n{report}", rank.rank) from error
    return results[ranks[0]]
