"""Where a transformer step's time goes on rank zero, in Lightning and in rankwise: ``phases.py ROUNDS OUT``."""

import json
import os
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import lightning

import rankwise
from benchmarks.contenders import QUIET, Task
from benchmarks.running import Samples, in_turn
from benchmarks.workloads import WORKLOADS

WORKLOAD = WORKLOADS["transformer"]
TRAINERS = {"Lightning": lightning.Trainer, "rankwise": rankwise.Trainer}


class Phased(Task):
    def __init__(self) -> None:
        super().__init__(WORKLOAD, fused=None)
        self.seconds: dict[str, float] = defaultdict(float)
        self._since = 0.0

    def _end(self, phase: str) -> None:
        now = time.perf_counter()
        if self.trainer.fit_loop.epoch_loop.batch_idx > WORKLOAD.warm_up:
            self.seconds[phase] += now - self._since
        self._since = now

    def on_train_batch_start(self, *_: Any) -> None:
        self._end("the loop between steps")

    def on_before_backward(self, *_: Any) -> None:
        self._end("forward")

    def on_after_backward(self) -> None:
        self._end("backward and gradient reduction")

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self._end("optimizer")


def take_turns(job: rankwise.Strategy, rounds: int) -> Samples:
    samples: Samples = {name: defaultdict(list) for name in TRAINERS}
    launch_variables = dict(os.environ)
    for round_ in range(rounds):
        for name in in_turn(TRAINERS, round_):
            os.environ.update(launch_variables)  # Lightning deletes WORLD_SIZE when it is done
            task = Phased()
            trainer = TRAINERS[name](strategy="ddp", accelerator="cpu", devices=job.world_size, max_epochs=1, **QUIET)
            trainer.fit(task, WORKLOAD.loader(job.world_size))
            for phase, seconds in (task.seconds | {"whole step": sum(task.seconds.values())}).items():
                samples[name][phase].append(1000 * seconds / WORKLOAD.steps)
    return samples


if __name__ == "__main__":
    job = rankwise.connect(accelerator="cpu", devices=2, launcher="spawn")
    Path(sys.argv[2]).write_text(json.dumps(job.launch(take_turns, int(sys.argv[1]))))
