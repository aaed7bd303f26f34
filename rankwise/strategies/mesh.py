"""What all strategies share whose neighbouring ranks split the layers of one model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.checkpoints.state import TrainingState
from rankwise.collectives import Collective
from rankwise.data import randomness
from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError
from rankwise.plan import Plan
from rankwise.strategies import replicas
from rankwise.strategies.base import Strategy
from rankwise.strategies.random_streams import drawn_by_replica


class MeshStrategy(Strategy):
    """Each ``tensor_parallel`` neighbouring ranks are one replica: they get the same batches and random numbers.

    A subclass that splits parameters sets ``state`` and ``gradients`` in ``prepare``.

    Args:
        tensor_parallel: How many ranks split each layer.
        **options: The options of every strategy.
    """

    tensor_parallel = 1
    stays_split = False
    """The layers were built in parts, so ``release`` cannot leave an ordinary module, and ``state`` goes on serving."""

    def __init__(self, *, tensor_parallel: int = 1, **options: Any) -> None:
        super().__init__(**options)
        self.tensor_parallel = checked_size(type(self), "tensor_parallel", tensor_parallel)

    def _replica_size(self, plan: Plan) -> int:
        return self.tensor_parallel

    def check(self, plan: Plan) -> None:
        if plan.world_size % (size := self._replica_size(plan)):
            raise ConfigurationError(
                f"tensor_parallel={size} does not divide the job's {plan.world_size} ranks into equal groups. "
                f"Pass a number that does, or use a multiple of {size} devices."
            )

    def notes(self) -> dict[str, str]:
        size = self._replica_size(self.plan)
        return {"mesh": f"{self.world_size // size} data parallel x {size} tensor parallel"} if self.uses_mesh else {}

    @property
    def uses_mesh(self) -> bool:
        return self.stays_split or self._replica_size(self.plan) > 1

    @property
    def data_replica(self) -> tuple[int, int]:
        size = self._replica_size(self.plan)
        return self.rank // size, self.world_size // size

    @property
    def splits_batch(self) -> bool:
        return type(self).take_share is not MeshStrategy.take_share

    @property
    def replica_group(self) -> Collective:
        return self.collective  # what ``state`` calls replicated is so on every rank

    def take_share(self, batch: object) -> Any:
        """Datasets may draw random numbers, and so may the loop before it calls the model."""
        if self._replica_size(self.plan) == 1:
            return batch
        with operation("reading a batch for a split model", sealed=True):
            batch, state = self.context.replica.broadcast((batch, randomness.capture(self.device)))
        randomness.restore(state, self.device)
        return batch

    def wrap(self, module: nn.Module) -> nn.Module:
        replicas.broadcast_module(self.context.data_parallel, module)
        return module

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with drawn_by_replica(self.context) if self.uses_mesh else nullcontext():
            return super().forward(function, *args, **kwargs)

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        replicas.average_gradients(self.context.data_parallel, parameters)

    # A model that stays split.

    @property
    def _left_split(self) -> TrainingState | None:
        return self.state if self.stays_split and not self.models.held and hasattr(self, "state") else None

    def released_state(self, module: nn.Module) -> TrainingState:
        state = self._left_split
        return state if state is not None and state.module is module else super().released_state(module)

    @contextmanager
    def whole_weights(self, module: nn.Module | None = None, *, on_cpu: bool = False) -> Iterator[None]:
        state, device = self._left_split, torch.device("cpu") if on_cpu else self.device
        with (
            super().whole_weights(module, on_cpu=on_cpu),
            nullcontext() if state is None else state.whole_weights(state.module if module is None else module, device),
        ):
            yield


def checked_size(strategy: type, name: str, size: object) -> int:
    if type(size) is not int or size < 1:
        raise ConfigurationError(
            f"{strategy.__name__}({name}={size!r}) cannot be used. Pass a number of ranks, 1 or more."
        )
    return size
