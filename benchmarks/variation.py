"""Why the logging step's time differs from one fit to the next: ``variation.py FITS OUT``."""

import gc
import json
import os
import resource
import sys
import time
from collections import defaultdict
from pathlib import Path

import rankwise
from benchmarks.contenders import QUIET, Task
from benchmarks.workloads import WORKLOADS, Stopwatch

WORKLOAD = WORKLOADS["logging"]
STEP, YARDSTICK = "a step", "the fixed loop, on the slower rank"


def fixed_loop() -> None:
    """Python alone: no tensors, no system calls, no other rank."""
    json.loads(json.dumps({str(number): [number] for number in range(60)}, indent=1))


class Accounts(Stopwatch):
    """Also books what the kernel and the collector did in the timed steps, and runs a fixed loop after each step."""

    def __init__(self) -> None:
        super().__init__(WORKLOAD)
        self.totals: dict[str, float] = {}
        self._collecting = self._yardstick = 0.0

    def on_collection(self, phase: str, _: object) -> None:
        self._collecting += time.perf_counter() * (1 if phase == "stop" else -1)

    def _counters(self) -> dict[str, float]:
        usage, now = resource.getrusage(resource.RUSAGE_THREAD), time.perf_counter()
        queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
        return {
            STEP: now - self._yardstick,
            "of it, asleep": now - time.thread_time() - queued,
            "of it, waiting for a core": queued,
            "of it, in the kernel": usage.ru_stime,
            "of it, collecting garbage": self._collecting,
            YARDSTICK: self._yardstick,
        }

    def tick(self) -> None:
        if self._ticks in (WORKLOAD.warm_up, WORKLOAD.warm_up + WORKLOAD.steps):
            self.totals = {name: value - self.totals.get(name, 0) for name, value in self._counters().items()}
        super().tick()
        start = time.thread_time()
        fixed_loop()
        self._yardstick += time.thread_time() - start


def fits(job: rankwise.Strategy, count: int) -> dict[str, list[float]]:
    """Each figure in ms a step, for each fit."""
    samples = defaultdict(list)
    launch_variables = dict(os.environ)
    for _ in range(count):
        os.environ.update(launch_variables)  # Lightning deletes WORLD_SIZE when it is done
        task = Task(WORKLOAD, fused=None)
        task.watch = accounts = Accounts()
        gc.callbacks.append(accounts.on_collection)
        trainer = rankwise.Trainer(strategy="ddp", accelerator="cpu", devices=job.world_size, max_epochs=1, **QUIET)
        trainer.fit(task, WORKLOAD.loader(job.world_size))
        gc.callbacks.remove(accounts.on_collection)
        for name, seconds in (accounts.totals | {YARDSTICK: job.reduce(accounts.totals[YARDSTICK], "max")}).items():
            samples[name].append(1000 * seconds / WORKLOAD.steps)
    return samples


if __name__ == "__main__":
    job = rankwise.connect(accelerator="cpu", devices=2, launcher="spawn")
    Path(sys.argv[2]).write_text(json.dumps(job.launch(fits, int(sys.argv[1]))))
