"""Whole tensors from ``fully_shard``'s, and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from rankwise.checkpoints.state import Moments, PartitionedState, group_of, place_moments
from rankwise.collectives import Collective
from rankwise.containers import map_tensors
from rankwise.strategies.gradients import Gradients, Pieces, dense_values


class ShardedGradients(Gradients):
    def __init__(self, group: Collective, shard_size: int) -> None:
        super().__init__(group)
        self._ranks, self._shard_size = group.size, shard_size

    def pieces(self, parameters: Sequence[Tensor]) -> list[Pieces]:
        slices, replicated = Pieces([], self._shard_size / self._ranks), Pieces([], 1 / self._ranks)
        for parameter in parameters:
            if parameter.grad is not None and (own := local(dense_values(parameter))).numel():
                (slices if isinstance(parameter.grad, DTensor) else replicated).tensors.append(own)
        return [slices, replicated]


class ShardedState(PartitionedState):
    def __init__(
        self, module: nn.Module, optimizers: Sequence[Optimizer], reshard: Callable[[], None] | None = None
    ) -> None:
        super().__init__(module, optimizers)
        self._reshard = reshard

    def entries(self) -> dict[str, Any]:
        if self._reshard is not None:  # a forward pass with no backward leaves gathered copies in the modules
            self._reshard()
        return super().entries()

    def read_weight(self, parameter: Tensor) -> Tensor:
        return whole(parameter)

    def held_weight(self, parameter: Tensor) -> Tensor:
        return local(parameter)

    def write_weight(self, parameter: Tensor, value: Tensor) -> None:
        _fill(parameter, value)

    def read_gradient(self, parameter: Tensor) -> Tensor | None:
        return None if parameter.grad is None else whole(parameter.grad)

    def write_gradient(self, parameter: Tensor, value: Tensor | None) -> None:
        if value is None:
            parameter.grad = None
            return
        if parameter.grad is None:
            parameter.grad = torch.empty_like(parameter)
        _fill(parameter.grad, value)

    def read_moments(self, optimizer: Optimizer, parameter: Tensor) -> Moments:
        return {key: map_tensors(whole, value) for key, value in optimizer.state.get(parameter, {}).items()}

    def write_moments(self, optimizer: Optimizer, parameter: Tensor, moments: Moments) -> None:
        if not isinstance(parameter, DTensor):
            super().write_moments(optimizer, parameter, moments)
            return
        group = group_of(optimizer, parameter)

        def place(key: str, value: Tensor) -> Any:
            if value.shape == parameter.shape:
                return _spread_like(parameter, value)
            return place_moments({key: value}, local(parameter), group)[key]

        optimizer.state[parameter] = {key: map_tensors(partial(place, key), value) for key, value in moments.items()}


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.device_mesh.size() == 1:  # its group ends with the launch, and torch 2.9 would still ask for it
        return local(tensor).to(tensor.device_mesh.device_type)
    on_device: Any = tensor.to(tensor.device_mesh.device_type)  # NCCL cannot gather offloaded shards
    gathered: Tensor = on_device.full_tensor()
    return gathered


def _fill(target: Tensor, value: Tensor) -> None:
    if isinstance(target, DTensor):
        mesh = target.device_mesh
        rows = -(-len(value) // mesh.size(mesh.ndim - 1))
        start = rows * mesh.get_local_rank(mesh.ndim - 1)
        value = value[start : start + rows]
        if not value.numel():
            return
    local(target).detach().copy_(value)


def _spread_like(parameter: DTensor, value: Tensor) -> Tensor:
    spread = torch.empty_like(parameter.detach())
    _fill(spread, value)
    return spread
