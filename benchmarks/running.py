"""Starting the benchmark programs and collecting their samples."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path
from typing import Any

Samples = dict[str, dict[str, list[float]]]
"""Each round's figure, by column and then by row."""

PEAK_MEMORY = "peak MiB on the GPU"
_ROOT = Path(__file__).parent.parent


def in_turn(contenders: Iterable[str], round_: int) -> list[str]:
    """An order that rotates with each round, so that drift hits all contenders alike."""
    names = list(contenders)
    first = round_ % len(names)
    return names[first:] + names[:first]


def run(module: str, arguments: list[str], environments: list[dict[str, str]], *prefixes: list[str]) -> Any:
    """Run one process for each set of variables. The argument "OUT" becomes the file whose JSON is returned.

    ``prefixes`` are commands, one a process, that run the rest of its command line.
    """
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        out = Path(folder, "result.json")
        command = [sys.executable, "-m", module, *(str(out) if each == "OUT" else each for each in arguments)]
        path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
        processes = [
            subprocess.Popen([*prefix, *command], env=env | variables, cwd=folder, stdout=log, stderr=log)
            for variables, prefix in zip_longest(environments, prefixes, fillvalue=())
        ]
        try:
            failed = any(process.wait() for process in processes)
        finally:
            for process in processes:
                process.kill()
        if failed:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read()[-6000:]}")
        return json.loads(out.read_text())


def thread_variables(ranks: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks))}


def rank_variables(ranks: int) -> list[dict[str, str]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    threads = thread_variables(ranks)
    shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return [
        threads | {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        for rank in range(ranks)
    ]


def step_times(group: str, workloads: list[str], rounds: int, ranks: int = 2) -> Samples:
    variables = [thread_variables(ranks)] if group == "horovod" else rank_variables(ranks)
    samples: Samples = run("benchmarks.ranks", [group, str(rounds), "OUT", *workloads], variables)
    return samples


def step_times_apart(groups: dict[str, list[str]], workload: str, rounds: int) -> Samples:
    names = [f"{group}/{name}" for group, contenders in groups.items() for name in contenders]
    samples: Samples = run("benchmarks.apart", [str(rounds), "OUT", workload, *names], [thread_variables(2)])
    return samples


def _script(library: str, layers: int, variables: dict[str, str], **flags: Any) -> dict[str, float]:
    start = time.time()
    result = run("benchmarks.script", [library.lower(), str(layers), json.dumps(flags), "OUT"], [variables])
    return {"first_step": result["first_step"] - start, "whole": time.time() - start, "peak": result["peak_mib"]}


def launch_times(rounds: int) -> Samples:
    cases = {"ddp, to the first step": ("ddp", "first_step"), "ddp_spawn, fit then test": ("ddp_spawn", "whole")}
    samples: Samples = {case: {"Lightning": [], "rankwise": []} for case in cases}
    for round_ in range(rounds):
        for case, (strategy, figure) in cases.items():
            for library in in_turn(samples[case], round_):
                samples[case][library].append(
                    _script(library, 1, {}, strategy=strategy, devices=2, max_epochs=1)[figure]
                )
    return samples


def peak_memory() -> Samples:
    zero = ("deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3")
    runs = [("Lightning", "ddp"), *(("rankwise", strategy) for strategy in ("ddp", "ddp_sharded", *zero, "fsdp"))]
    # By default glibc keeps freed tensors in its heap, where they still count as the process's memory.
    give_back = {"MALLOC_MMAP_THRESHOLD_": "131072"}
    columns = {"10.5 M": (10, give_back), "105 M": (100, give_back), "105 M, glibc's default": (100, {})}
    flags = {"devices": 4, "max_steps": 3, "barebones": True}
    return {
        column: {
            f"{library} {strategy}": [_script(library, layers, variables, strategy=strategy, **flags)["peak"]]
            for library, strategy in runs
        }
        for column, (layers, variables) in columns.items()
    }


def samples_of(program: str, rounds: int) -> Samples:
    """From a program that starts its own ranks."""
    samples: Samples = run(f"benchmarks.{program}", [str(rounds), "OUT"], [{}])
    return samples
