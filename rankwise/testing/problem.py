"""A small training problem with everything that trips engines up, and its answer from one plain process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, StepLR
from torch.utils.data import DataLoader, TensorDataset

BATCHES = 5  # odd, so that accumulation ends on a short window
Weights = Mapping[str, Tensor]


class Network(nn.Module):
    """Tied, frozen and optionally unused parameters, and a buffer, in sizes that neither 2 nor 3 divides."""

    scale: Tensor

    def __init__(self, *, unused: bool = False) -> None:
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.frozen = nn.Linear(7, 5).requires_grad_(False)
        self.hidden = nn.Linear(5, 7)
        self.unused = nn.Linear(5, 5) if unused else None
        self.head = nn.Linear(7, 11)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.linspace(0.5, 1.5, 7))

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(torch.tanh(self.hidden(self.frozen(self.embed(tokens)))) * self.scale)
        return logits

    def loss(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]).float(), batch[1])


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. Adam would hide a wrongly scaled gradient, so it is SGD unless ``adam``, which has a large eps."""

    replicas: int
    batch_size: int
    adam: bool = False
    accumulate: int = 1
    clip_norm: float | None = None
    clip_value: float | None = None
    unused: bool = False

    def network(self) -> Network:
        return Network(unused=self.unused)

    def optimizer(self, module: nn.Module) -> Optimizer:
        trainable = [(name, parameter) for name, parameter in module.named_parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [parameter for name, parameter in trainable if name.endswith("weight")], "weight_decay": 0.1},
            {"params": [parameter for name, parameter in trainable if name.endswith("bias")], "lr": 0.02},
        ]
        return torch.optim.AdamW(groups, 0.05, eps=1e-2) if self.adam else torch.optim.SGD(groups, 0.1, momentum=0.9)

    def scheduler(self, optimizer: Optimizer) -> LRScheduler:
        return StepLR(optimizer, step_size=2, gamma=0.8)

    def rows(self) -> TensorDataset:
        shape = (2, BATCHES * self.replicas * self.batch_size)
        return TensorDataset(*torch.randint(11, shape, generator=torch.Generator().manual_seed(0)).unbind())

    def loader(self) -> DataLoader[Any]:
        return DataLoader(self.rows(), self.batch_size)

    def steps_after(self, index: int) -> bool:
        return (index + 1) % self.accumulate == 0 or index + 1 == BATCHES


class Reference:
    """The same training on the same global batches, in plain PyTorch, in this process."""

    def __init__(self, recipe: Recipe, start: Weights) -> None:
        self._recipe = recipe
        self.network = recipe.network()
        self.network.load_state_dict(start)
        self.renew_optimizer()

    def renew_optimizer(self) -> Reference:
        self.optimizer = self._recipe.optimizer(self.network)
        self._scheduler = self._recipe.scheduler(self.optimizer)
        return self

    def epoch(self) -> Reference:
        recipe = self._recipe
        for index, batch in enumerate(DataLoader(recipe.rows(), recipe.replicas * recipe.batch_size)):
            (self.network.loss(batch) / recipe.accumulate).backward()
            if recipe.steps_after(index):
                if recipe.clip_value is not None:
                    nn.utils.clip_grad_value_(self.network.parameters(), recipe.clip_value)
                if recipe.clip_norm is not None:
                    nn.utils.clip_grad_norm_(self.network.parameters(), recipe.clip_norm)
                self.optimizer.step()
                self.optimizer.zero_grad()
                self._scheduler.step()
        return self

    def weights(self) -> Weights:
        return self.network.state_dict()

    def mean_loss(self) -> float:
        return self.network.loss(list(self._recipe.rows().tensors)).item()


def rerun_difference(recipe: Recipe, start: Weights, loss: float, released: Network) -> float:
    """For a loop that has trained an epoch, evaluated, and trained another with a new optimizer."""
    reference = Reference(recipe, start).epoch()
    loss_difference = difference(loss, reference.mean_loss(), "the evaluation loss")
    if released.head.weight is not released.embed.weight:
        raise AssertionError("the released model's tied weights have come apart")
    return max(loss_difference, difference(released.state_dict(), reference.renew_optimizer().epoch().weights()))


def worst_rank(ends: list[Weights], expected: Weights) -> float:
    return max(difference(end, expected, f"rank {rank}'s weights") for rank, end in enumerate(ends))


def difference(found: Any, expected: object, where: str = "the result") -> float:
    """The largest difference between two nests of tensors and numbers. Raises where their structure differs."""
    if isinstance(expected, Mapping):
        if not isinstance(found, Mapping) or found.keys() != expected.keys():
            keys = list(found) if isinstance(found, Mapping) else found
            raise AssertionError(f"{where} has {keys}, where one process has {list(expected)}")
        return max((difference(found[key], expected[key], f"{where}[{key!r}]") for key in expected), default=0.0)
    if isinstance(expected, list | tuple):
        return difference(dict(enumerate(found)), dict(enumerate(expected)), where)
    if not isinstance(expected, Tensor | int | float):
        if found != expected:
            raise AssertionError(f"{where} is {found!r}, where one process has {expected!r}")
        return 0.0
    left, right = (torch.as_tensor(value).detach().cpu().double() for value in (found, expected))
    if left.shape != right.shape:
        raise AssertionError(f"{where} has shape {tuple(left.shape)}, where one process has {tuple(right.shape)}")
    return (left - right).abs().nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()
