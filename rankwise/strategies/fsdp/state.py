"""The weights, gradients and optimizer state of a sharded model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from rankwise.checkpoints.state import Moments, PartitionedState, TrainingState, group_of, place_moments
from rankwise.collectives import Collective
from rankwise.containers import map_tensors
from rankwise.strategies.fsdp.model import ShardedModel
from rankwise.strategies.fsdp.parameters import users_attributes
from rankwise.strategies.fsdp.root import gather
from rankwise.strategies.fsdp.shards import count_of_parts, fill, local, spread_like, whole
from rankwise.strategies.gradients import Gradients, Pieces, dense_values, parameters_of
from rankwise.strategies.mapped_weights import weights_on_cpu


class ShardedGradients(Gradients):
    def __init__(self, group: Collective) -> None:
        super().__init__(group)
        self._ranks = group.size

    def pieces(self, parameters: Sequence[Tensor]) -> list[Pieces]:
        found: dict[tuple[int, bool], list[Tensor]] = {}
        for parameter in parameters:
            if parameter.grad is not None and (own := local(dense_values(parameter))).numel():
                found.setdefault((count_of_parts(parameter.grad), own.is_cpu), []).append(own)
        return [Pieces(tensors, parts / self._ranks) for (parts, _), tensors in found.items()]


class ShardedState(PartitionedState):
    """Also serves after the model was handed back, while the optimizer's moments are still in shards."""

    def entries(self) -> dict[str, Any]:
        self.before_whole_weights()
        return super().entries()

    def read_weight(self, parameter: Tensor) -> Tensor:
        return whole(parameter)

    def held_weight(self, parameter: Tensor) -> Tensor:
        return local(parameter)

    def write_weight(self, parameter: Tensor, value: Tensor) -> None:
        fill(parameter, value)

    def read_gradient(self, parameter: Tensor) -> Tensor | None:
        return None if parameter.grad is None else whole(parameter.grad)

    def write_gradient(self, parameter: Tensor, value: Tensor | None) -> None:
        if value is None:
            parameter.grad = None
            return
        if parameter.grad is None:
            parameter.grad = torch.empty_like(parameter)
        fill(parameter.grad, value)

    def read_moments(self, optimizer: Optimizer, parameter: Tensor) -> Moments:
        return {key: map_tensors(whole, value) for key, value in optimizer.state.get(parameter, {}).items()}

    def write_moments(self, optimizer: Optimizer, parameter: Tensor, moments: Moments) -> None:
        if not isinstance(parameter, DTensor):
            super().write_moments(optimizer, parameter, moments)
            return
        group = group_of(optimizer, parameter)

        def place(key: str, value: Tensor) -> Any:
            if value.shape == parameter.shape:
                return spread_like(parameter, value)
            return place_moments({key: value}, local(parameter), group)[key]

        optimizer.state[parameter] = {key: map_tensors(partial(place, key), value) for key, value in moments.items()}


def gather_moments(state: TrainingState, collective: Collective) -> None:
    """Collective, once the model was handed back: make its optimizers' state whole too."""
    with weights_on_cpu(collective, leaving=state.checkpoint_bytes()) as keep:
        for optimizer in state.optimizers:
            for parameter in parameters_of(optimizer):
                if moments := optimizer.state.get(parameter):
                    optimizer.state[parameter] = map_tensors(lambda moment: keep(whole(moment)), moments)


class LiveState(ShardedState):
    """The state while FSDP has the model."""

    def __init__(
        self, module: nn.Module, optimizers: Sequence[Optimizer], model: ShardedModel, device: torch.device
    ) -> None:
        super().__init__(module, optimizers)
        self._model, self._device = model, device
        self._in_use: list[Any] = []

    def before_whole_weights(self) -> None:
        self._model.passes.reshard()  # a forward pass with no backward leaves gathered copies in the modules

    def entries(self) -> dict[str, Any]:
        with self._model.guards.lifted():
            entries = super().entries()
        # An override of state_dict that drops keep_vars, as peft's helper does, gives detached shards.
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        by_memory = {_memory(each): each for each in parameters.values() if isinstance(each, DTensor)}
        for name, value in entries.items():
            if isinstance(value, DTensor) and value not in self._model.names:
                entries[name] = by_memory[_memory(value)] if _memory(value) in by_memory else whole(value)
        return entries

    def load_weights(self, weights: Mapping[str, Any], *, strict: bool = True) -> None:
        with self._model.guards.lifted():
            super().load_weights(weights, strict=strict)

    @contextmanager
    def whole_weights(self, module: nn.Module, device: torch.device) -> Iterator[None]:
        with self._model.passes.resharded(self._device) as self._in_use, super().whole_weights(module, device):
            yield

    @contextmanager
    def ordinary_modules(self, module: nn.Module) -> Iterator[None]:
        with self._model.ordinary(module):
            if module is not self.module:  # the rest of the model may be called inside
                gather(self._in_use)
            yield
            self._model.passes.reshard()

    def whole_copy(self, parameter: Tensor, device: torch.device) -> nn.Parameter:
        copy = super().whole_copy(parameter, device)
        vars(copy).update(users_attributes(parameter))
        return copy


def _memory(shard: Tensor) -> object:
    """Tells shards apart on every rank, even on one whose part is empty."""
    return local(shard).untyped_storage().data_ptr(), shard.shape, shard.stride()
