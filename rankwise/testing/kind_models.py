"""Models and optimizers that each do one thing which an engine may not expect."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from rankwise.testing.kind_problem import RATE, WIDTH, Batch, Block, Net, drawn, squared_error


class RunsTwice(Net):
    def hidden(self, rows: Tensor, numbers: Tensor) -> Tensor:
        return super().hidden(self.blocks[0](rows), numbers)


class Recomputes(Net):
    def hidden(self, rows: Tensor, numbers: Tensor) -> Tensor:
        for block in (self.blocks[0], *self.blocks):
            rows = checkpoint(block, rows, use_reentrant=True)
        return rows


class PenalisesSlope(Net):
    def loss(self, batch: Batch) -> Tensor:
        outputs = self([inputs := batch[0].clone().requires_grad_(), *batch[1:]])
        (slope,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
        return squared_error(outputs, batch[1]) + slope.square().mean()


class NotingBlock(Block):
    def forward(self, rows: Tensor) -> Tensor:
        outputs = super().forward(rows)
        self.penalty = self.layer(rows.detach()).square().mean()
        return outputs


class BypassesBlocks(Net):
    def __init__(self) -> None:
        super().__init__(block=NotingBlock)

    def loss(self, batch: Batch) -> Tensor:
        loss = super().loss(batch)
        return loss + 50 * torch.stack([vars(block).pop("penalty") for block in self.blocks]).sum()


class Routes(Net):
    def hidden(self, rows: Tensor, numbers: Tensor) -> Tensor:
        rows = self.blocks[0](rows)
        chosen = numbers == 0
        return torch.where(chosen[:, None], self.blocks[1](rows), rows) if chosen.any() else rows


class GrowsATable(Net):
    table: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("table", torch.zeros(1), persistent=False)

    def hidden(self, rows: Tensor, numbers: Tensor) -> Tensor:
        if (length := int(numbers.max()) + 1) > len(self.table):
            self.table = torch.arange(length, device=rows.device).to(rows.dtype) / 64
        return super().hidden(rows + self.table[numbers, None], numbers)


class CountsRows(Net):
    rows_seen: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rows_seen", torch.zeros(7))

    def hidden(self, rows: Tensor, numbers: Tensor) -> Tensor:
        self.rows_seen += nn.functional.one_hot(numbers % 7, 7).sum(0)
        return super().hidden(rows, numbers)


class LooksUp(Net):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            nn.Embedding.from_pretrained(drawn(7, WIDTH, seed=seed), freeze=False, sparse=True) for seed in (20, 21)
        )

    def hidden(self, rows: Tensor, numbers: Tensor) -> Tensor:
        return super().hidden(rows + (self.tables[0](numbers % 7) + self.tables[1](numbers % 7)), numbers)


class Rotates(Net):
    def __init__(self) -> None:
        super().__init__()
        self.rotation = nn.Parameter(torch.view_as_complex(drawn(WIDTH, 2, seed=20)))

    def hidden(self, rows: Tensor, numbers: Tensor) -> Tensor:
        return super().hidden((rows * self.rotation.square()).imag, numbers)


class Lagging(Optimizer):
    """SGD that keeps the weights of one step ago, and puts them in the model for evaluation."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model.parameters(), {"lr": RATE})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure and closure()
        for each in _with_gradients(self):
            self.state[each]["before"] = each.detach().clone()
            each.detach().sub_(each.grad, alpha=RATE)
        return loss

    @torch.no_grad()
    def eval(self) -> None:
        for each, state in self.state.items():
            each.copy_(state["before"])


class Normalised(Optimizer):
    """SGD whose steps all have the same length."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model.parameters(), {"lr": RATE})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure and closure()
        trained = _with_gradients(self)
        norm = sum(each.grad.square().sum() for each in trained) ** 0.5
        for each in trained:
            each.detach().sub_(each.grad * (0.1 / norm))
        return loss


def _with_gradients(optimizer: Optimizer) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
