"""What the timings add to a very short step: blocks of steps with and without them take turns in one run.

python -m benchmarks.timing_cost
"""

import time
from statistics import median

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import rankwise
from rankwise.diagnostics.stopwatch import Stopwatch
from rankwise.health.timings import Timer

BLOCK, PAIRS, BATCH = 10, 200, 32
SWITCHED = [(Stopwatch, "enter"), (Stopwatch, "leave"), (Timer, "end_step")]
FLAGS = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_spawn"}


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))


def loader() -> DataLoader:
    return DataLoader(torch.randn(2 * BATCH * 2 * BLOCK * PAIRS, 64), BATCH, shuffle=True)


class Turns:
    """Ticked between steps. Without the timings, the calls that record them are still made, and do nothing."""

    def __init__(self) -> None:
        self._methods = [getattr(*each) for each in SWITCHED]
        self._ticks: list[float] = []

    def tick(self) -> None:
        block, place = divmod(len(self._ticks), BLOCK)
        if not place:
            for (owner, name), method in zip(SWITCHED, self._methods, strict=True):
                setattr(owner, name, method if block % 2 else lambda self, phase=0: None)
        self._ticks.append(time.perf_counter())

    def report(self, name: str, strategy: rankwise.Strategy) -> None:
        steps = [later - earlier for earlier, later in zip(self._ticks, self._ticks[1:], strict=False)]
        blocks = [median(steps[start + 2 : start + BLOCK]) for start in range(0, len(steps), BLOCK)]
        step, added = median(blocks[::2]), median(on - off for off, on in zip(blocks[::2], blocks[1::2], strict=True))
        start = time.perf_counter()
        for _ in range(100):
            strategy.timer.run.compare()
        comparison = (time.perf_counter() - start) / 100
        if strategy.is_rank_zero:
            print(f"| {name} | {1e3 * step:.2f} | {1e6 * added:.1f} | {added / step:.2%} | {1e3 * comparison:.2f} |")


def plain_loop(strategy: rankwise.Strategy) -> None:
    (model, optimizer), turns = strategy.setup(network, lambda each: torch.optim.AdamW(each.parameters())), Turns()
    for batch in strategy.shard(loader()):
        turns.tick()
        strategy.backward(model(batch).square().mean())
        strategy.step(optimizer)
    turns.report("plain loop", strategy)


class Task(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = network()

    def on_train_start(self) -> None:
        self.turns = Turns()

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        self.turns.tick()
        return self.network(batch).square().mean()

    def on_train_end(self) -> None:
        self.turns.report("Trainer", self.trainer.strategy.core)

    def train_dataloader(self) -> DataLoader:
        return loader()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    print("| | ms a step | µs added | share | ms for a comparison of the ranks |\n| --- | --- | --- | --- | --- |")
    rankwise.connect(**FLAGS).launch(plain_loop)
    rankwise.Trainer(**FLAGS, max_epochs=1, barebones=True).fit(Task())
