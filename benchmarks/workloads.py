"""The models that are timed. Each trains with default AdamW on the mean square of its output."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

WARM_UP_STEPS = 4


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch: tuple[int, ...]
    steps: int
    metrics: int = 0
    precision: str = "32-true"

    def loader(self, ranks: int) -> DataLoader[Tensor]:
        """The global data of ``ranks`` ranks, in batches of one rank's size."""
        rows = (WARM_UP_STEPS + self.steps + 1) * self.batch[0] * ranks
        data: Any = torch.randn(rows, *self.batch[1:])
        return DataLoader(data, self.batch[0], pin_memory=torch.cuda.is_initialized())


def linear_stack(layers: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers)))


def encoder(layers: int, width: int, heads: int) -> nn.Module:
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True) for _ in range(layers))
    )


def gpt2_sized() -> nn.Module:
    """124 M parameters: GPT-2's blocks, and a head the size of its tied embedding."""
    return encoder(12, 768, 12).append(nn.Linear(768, 50257, bias=False))


WORKLOADS = {
    "logging": Workload(
        lambda: nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)), (32, 64), steps=100, metrics=10
    ),
    "wide": Workload(lambda: linear_stack(8), (16, 1024), steps=15),
    "transformer": Workload(lambda: encoder(4, 256, 4), (8, 64, 256), steps=12),
    "gpt2": Workload(gpt2_sized, (8, 512, 768), steps=40, metrics=10, precision="bf16-mixed"),
    # Small enough for the stand-in.
    "rehearsal": Workload(lambda: encoder(1, 64, 2), (2, 8, 64), steps=2, metrics=2, precision="bf16-mixed"),
}


def loss_of(output: Tensor) -> Tensor:
    return output.float().square().mean()


class Stopwatch:
    """Ticked once a step, at the same point of each, so that all the work between steps counts too."""

    def __init__(self, workload: Workload) -> None:
        self._steps = workload.steps
        self._ticks = 0
        self._times: list[float] = []

    def tick(self) -> None:
        if self._ticks in (WARM_UP_STEPS, WARM_UP_STEPS + self._steps):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self._times.append(time.perf_counter())
        self._ticks += 1

    @property
    def milliseconds(self) -> float:
        start, end = self._times
        return 1000 * (end - start) / self._steps
