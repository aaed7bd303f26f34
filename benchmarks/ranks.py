"""The program that each rank of a step benchmark runs: ``ranks.py GROUP ROUNDS OUT WORKLOAD...``.

All contenders of the group take turns in the same processes. A GROUP such as "fsdp/rankwise" names a single one.
"""

import gc
import json
import logging
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import rankwise
from benchmarks import contenders
from benchmarks.running import PEAK_MEMORY, in_turn
from benchmarks.workloads import WORKLOADS, Workload


def take_turns(group: dict[str, Callable[[Workload], float]], rounds: int, out: str, workloads: list[str]) -> None:
    times: dict[str, dict[str, list[float]]] = {workload: {name: [] for name in group} for workload in workloads}
    launch_variables = dict(os.environ)
    for round_ in range(rounds):
        for workload in workloads:
            for name in in_turn(group, round_):
                os.environ.update(launch_variables)  # Lightning deletes WORLD_SIZE when it is done
                torch.manual_seed(0)
                gc.collect()
                dist.barrier()
                if on_gpu := torch.cuda.is_initialized():
                    torch.cuda.reset_peak_memory_stats()
                    left_by_others = torch.cuda.memory_allocated()
                times[workload][name].append(group[name](WORKLOADS[workload]))
                if on_gpu:
                    peak = torch.cuda.max_memory_allocated() - left_by_others
                    times.setdefault(PEAK_MEMORY, {}).setdefault(name, []).append(peak / 2**20)
    for column in times.values():  # the slowest rank's, which differs where the ranks never wait for each other
        for name, own in column.items():
            highest = torch.tensor(own, device="cuda" if dist.get_backend() == "nccl" else "cpu")
            dist.all_reduce(highest, dist.ReduceOp.MAX)
            column[name] = highest.tolist()
    if dist.get_rank() == 0:
        Path(out).write_text(json.dumps(times))


def under_horovod(strategy: rankwise.Strategy, rounds: int, out: str, workloads: list[str]) -> None:
    group = {"hand-written": contenders.hand_horovod, "rankwise": lambda work: contenders.plain_loop(strategy, work)}
    take_turns(group, rounds, out, workloads)


def main(group: str, rounds: str, out: str, *workloads: str) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if group == "horovod":
        # Unfused like the hand-written loop, or the kernel's gain would hide what we add.
        strategy = rankwise.connect(strategy="horovod", accelerator="cpu", devices=2, fused_optimizer=False)
        strategy.launch(under_horovod, int(rounds), out, list(workloads))
        return
    if group == "gpu":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # Our own rendezvous, which listens on loopback only. Every library adopts the group that it finds.
    rankwise.connect(strategy="ddp", accelerator="cuda" if group == "gpu" else "cpu").launch(rankwise.Strategy.barrier)
    if not dist.is_initialized():  # a job of one rank leaves no group behind
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    group, _, only = group.partition("/")
    chosen = {name: each for name, each in contenders.GROUPS[group].items() if only in ("", name)}
    take_turns(chosen, int(rounds), out, list(workloads))


if __name__ == "__main__":
    main(*sys.argv[1:])
