"""The models that are timed. Each trains with default AdamW, and all but distilgpt2 on its output's mean square."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

PRETRAINED = "distilbert/distilgpt2"


def loss_of(output: Tensor) -> Tensor:
    return output.float().square().mean()


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch: tuple[int, ...]
    steps: int
    metrics: int = 0
    precision: str = "32-true"
    warm_up: int = 3
    data: Callable[..., Tensor] = torch.randn
    loss: Callable[[Tensor], Tensor] = loss_of
    blocks: Callable[[nn.Module], Iterable[nn.Module]] = nn.Module.children
    """What a loop that is written on FSDP shards one by one."""

    def loader(self, ranks: int) -> DataLoader[Tensor]:
        """The global data of ``ranks`` ranks, in batches of one rank's size."""
        rows = (self.warm_up + self.steps + 1) * self.batch[0] * ranks
        data: Any = self.data(rows, *self.batch[1:])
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


class Pretrained(nn.Module):
    """Takes rows of tokens, and returns the loss of predicting each from those before it."""

    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.network = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32, use_kernels=False).train()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.network(tokens, labels=tokens, use_cache=False).loss


def python_manual(rows: int, length: int) -> Tensor:
    from transformers import AutoTokenizer

    text = "\n".join(topics[name] for name in sorted(topics))[: 20 * rows * length]
    tokens = AutoTokenizer.from_pretrained(PRETRAINED)(text, verbose=False).input_ids
    return torch.tensor(tokens[: rows * length]).view(rows, length)


WORKLOADS = {
    "logging": Workload(
        lambda: nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)), (32, 64), steps=100, metrics=10
    ),
    "wide": Workload(lambda: linear_stack(8), (16, 1024), steps=10),
    "transformer": Workload(lambda: encoder(4, 256, 4), (8, 64, 256), steps=6),
    "distilgpt2": Workload(
        Pretrained,
        (2, 64),
        steps=2,
        warm_up=2,
        data=python_manual,
        loss=lambda loss: loss,
        blocks=lambda model: model.network.transformer.h,
    ),
    "gpt2": Workload(gpt2_sized, (8, 512, 768), steps=40, metrics=10, precision="bf16-mixed"),
    # Small enough for the stand-in.
    "rehearsal": Workload(lambda: encoder(1, 64, 2), (2, 8, 64), steps=2, metrics=2, precision="bf16-mixed"),
}


class Stopwatch:
    """Ticked once a step, at the same point of each, so that all the work between steps counts too."""

    def __init__(self, workload: Workload) -> None:
        self._steps, self._first = workload.steps, workload.warm_up
        self._ticks = 0
        self._times: list[float] = []

    def tick(self) -> None:
        if self._ticks in (self._first, self._first + self._steps):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            self._times.append(time.perf_counter())
        self._ticks += 1

    @property
    def has_stopped(self) -> bool:
        return len(self._times) == 2

    @property
    def milliseconds(self) -> float:
        start, end = self._times
        return 1000 * (end - start) / self._steps
