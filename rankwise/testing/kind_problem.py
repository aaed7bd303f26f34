"""What the kinds of models share: a network that engines shard block by block, and a loop with or without ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset

from rankwise.containers import copy_to_cpu
from rankwise.strategies import Strategy

WIDTH = 513  # the smallest block that FSDP gathers by itself, in a size that 2 does not divide
STEPS = 2
RATE = 0.005
Batch = list[Tensor]
"""Inputs, targets and row numbers."""


def drawn(*shape: int, seed: int) -> Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


class Layer(nn.Linear):
    """Starts with the same weights in every process."""

    def __init__(self, inputs: int, outputs: int, seed: int) -> None:
        self.seed = seed
        super().__init__(inputs, outputs)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.copy_(drawn(self.out_features, self.in_features, seed=self.seed) / self.in_features**0.5)
        self.bias.fill_(0.1)


class Block(nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.layer = Layer(WIDTH, WIDTH, seed)

    def forward(self, rows: Tensor) -> Tensor:
        return torch.tanh(self.layer(rows))


class Net(nn.Module):
    """Subclasses change ``hidden`` or ``loss``."""

    def __init__(self, seed: int = 0, block: type[Block] = Block) -> None:
        super().__init__()
        self.stem, self.head = Layer(4, WIDTH, seed), Layer(WIDTH, 1, seed + 1)
        self.blocks = nn.ModuleList([block(seed + 2), block(seed + 3)])

    def hidden(self, rows: Tensor, numbers: Tensor) -> Tensor:
        for block in self.blocks:
            rows = block(rows)
        return rows

    def forward(self, batch: Batch) -> Tensor:
        outputs: Tensor = self.head(self.hidden(self.stem(batch[0]), batch[2]))
        return outputs.float()

    def loss(self, batch: Batch) -> Tensor:
        return squared_error(self(batch), batch[1])


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs - targets).square().mean()


def sgd(model: nn.Module) -> Optimizer:
    return torch.optim.SGD(model.parameters(), RATE)


class OneProcess:
    """A strategy's calls in plain PyTorch, which gives the expected result."""

    device = torch.device("cpu")

    def setup(
        self, make_model: Callable[[], nn.Module], make_optimizer: Callable[[nn.Module], Optimizer] | None = None
    ) -> tuple[Any, Any]:
        model = make_model()
        return model, make_optimizer and make_optimizer(model)

    def shard(self, loader: Iterable[Batch]) -> Iterable[Batch]:
        return loader

    def backward(self, loss: Tensor, *, mean_over: Tensor | None = None, retain_graph: bool = False) -> None:
        torch.autograd.backward(loss, retain_graph=retain_graph)

    def step(self, optimizer: Optimizer) -> None:
        optimizer.step()
        optimizer.zero_grad()

    def whole_weights(self) -> AbstractContextManager[None]:
        return nullcontext()


@dataclass(frozen=True)
class Loop:
    strategy: Strategy | OneProcess
    batch_size: int
    step_rows: int

    def batches(self) -> Iterable[Batch]:
        count = STEPS * self.step_rows
        rows = TensorDataset(drawn(count, 4, seed=10), drawn(count, 1, seed=11), torch.arange(count))
        return self.strategy.shard(DataLoader(rows, self.batch_size))

    def epoch(self, model: Net, optimizer: Optimizer, after_step: Callable[[], object] = lambda: None) -> None:
        for batch in self.batches():
            self.strategy.backward(model.loss(batch))
            self.strategy.step(optimizer)
            after_step()

    def train(self, make_model: Callable[[], Net], make_optimizer: Callable[[nn.Module], Optimizer] = sgd) -> Weights:
        model, optimizer = self.strategy.setup(make_model, make_optimizer)
        self.epoch(model, optimizer)
        return weights_of(model)


Weights = dict[str, Tensor]


def weights_of(*models: nn.Module) -> Weights:
    return {
        f"{name} of model {number}": copy_to_cpu(torch.view_as_real(value) if value.is_complex() else value)
        for number, model in enumerate(models)
        for name, value in model.state_dict().items()
    }
