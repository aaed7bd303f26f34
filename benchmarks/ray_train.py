"""rankwise beside Ray Train's own Lightning integration: the step, and the time from ``fit`` to the first step.

scripts/test-ray --run python -m benchmarks.ray_train [--rounds 3]
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from benchmarks.workloads import WORKLOADS, Stopwatch, loss_of

RANKS = 2
TIMED = ("logging", "wide")
FLAGS: dict[str, Any] = {
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Task(lightning.LightningModule):
    def __init__(self, name: str, out: str) -> None:
        super().__init__()
        self.workload_name, self.out = name, out
        self.model, self.stopwatch = WORKLOADS[name].model(), Stopwatch(WORKLOADS[name])

    def train_dataloader(self) -> Any:
        return WORKLOADS[self.workload_name].loader(RANKS)

    def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
        if index == 0:
            self.first_step = time.time()
        self.stopwatch.tick()
        loss = loss_of(self.model(batch))
        for metric in range(WORKLOADS[self.workload_name].metrics):
            self.log(f"metric{metric}", loss.detach(), sync_dist=True)
        return loss

    def on_train_end(self) -> None:
        if self.global_rank == 0:
            Path(self.out, self.workload_name).write_text(json.dumps([self.first_step, self.stopwatch.milliseconds]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def stock_worker(config: dict[str, str]) -> None:
    from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, RayTrainReportCallback, prepare_trainer

    for name in TIMED:
        parts = {"plugins": [RayLightningEnvironment()], "callbacks": [RayTrainReportCallback()]}
        prepare_trainer(lightning.Trainer(strategy=RayDDPStrategy(), **parts, **FLAGS)).fit(Task(name, config["out"]))


def rankwise_worker(config: dict[str, str]) -> None:
    import rankwise

    for name in TIMED:
        rankwise.Trainer(callbacks=[rankwise.ray.ReportCallback()], **FLAGS).fit(Task(name, config["out"]))


def in_torch_trainer(worker: Callable[[dict[str, str]], None], out: str) -> None:
    size, storage = ScalingConfig(num_workers=RANKS), RunConfig(storage_path=out)
    TorchTrainer(worker, train_loop_config={"out": out}, scaling_config=size, run_config=storage).fit()


def with_launcher(out: str) -> None:
    import rankwise

    for name in TIMED:
        rankwise.Trainer(launcher="ray", accelerator="cpu", devices=RANKS, **FLAGS).fit(Task(name, out))


CONTENDERS: dict[str, Callable[[str], None]] = {
    "TorchTrainer, Ray's integration": lambda out: in_torch_trainer(stock_worker, out),
    "TorchTrainer, rankwise": lambda out: in_torch_trainer(rankwise_worker, out),
    '`launcher="ray"`': with_launcher,
}


def measure(contender: Callable[[str], None]) -> list[float]:
    with tempfile.TemporaryDirectory() as out:
        start = time.time()
        contender(out)
        found = [json.loads(Path(out, name).read_text()) for name in TIMED]
    return [found[0][0] - start, *(milliseconds for _, milliseconds in found)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    ray.init(address="local", num_cpus=RANKS, include_dashboard=False, log_to_driver=False)
    results: dict[str, list[list[float]]] = {name: [] for name in CONTENDERS}
    for _ in range(rounds):
        for name, contender in CONTENDERS.items():
            results[name].append(measure(contender))
            print(name, results[name][-1], flush=True)
    print(f"| | first step, s | {' | '.join(f'{name}, ms a step' for name in TIMED)} |\n|---|---|---|---|")
    for name, rows in results.items():
        cells = [
            f"{statistics.median(each):.3g} ({min(each):.3g} to {max(each):.3g})" for each in zip(*rows, strict=True)
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
