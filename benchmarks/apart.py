"""Turns in fresh ranks, for engines that leave settings in a process: ``apart.py ROUNDS OUT WORKLOAD GROUP/NAME...``.

The ranks are forks of this process, because their imports would take longer than their steps.
"""

import json
import os
import sys
from collections import defaultdict
from importlib import import_module
from pathlib import Path

from benchmarks import contenders, ranks, running


def one_turn(contender: str, workload: str, out: str) -> list[float]:
    children = []
    for variables in running.rank_variables(2):
        if (child := os.fork()) == 0:
            os.environ.update(variables)
            ranks.main(contender, "1", out, workload)
            sys.exit()  # multiprocessing would skip the exit handlers, in which a rank leaves its job
        children.append(child)
    statuses = [os.waitpid(child, 0)[1] for child in children]
    if any(statuses):
        sys.exit(f"{contender} failed.")
    (times,) = json.loads(Path(out).read_text())[workload].values()
    return times


def main(rounds: str, out: str, workload: str, *names: str) -> None:
    contenders.load_deepspeed()
    for module in ("accelerate", "torch.distributed.fsdp", "transformers.models.gpt2.modeling_gpt2"):
        import_module(module)
    samples: running.Samples = defaultdict(lambda: defaultdict(list))
    for round_ in range(int(rounds)):
        for contender in running.in_turn(names, round_):
            group, _, name = contender.partition("/")
            samples[group][name] += one_turn(contender, workload, out)
    Path(out).write_text(json.dumps(samples))


if __name__ == "__main__":
    main(*sys.argv[1:])
