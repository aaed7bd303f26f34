"""Whole tensors from ``fully_shard``'s, and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from rankwise.checkpoints.state import Moments, PartitionedState, place_moments


class ShardedState(PartitionedState):
    def __init__(
        self, module: nn.Module, optimizers: Sequence[Optimizer], reshard: Callable[[], None] | None = None
    ) -> None:
        super().__init__(module, optimizers)
        # A forward pass with no backward leaves gathered copies in the modules.
        self._reshard = reshard or _nothing

    def entries(self) -> dict[str, Any]:
        self._reshard()
        return super().entries()

    def weights(self, *, keep: bool = True) -> dict[str, Any]:
        self._reshard()
        return super().weights(keep=keep)

    def load_weights(self, weights: Mapping[str, Any], *, strict: bool = True) -> None:
        self._reshard()
        super().load_weights(weights, strict=strict)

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
        moments = optimizer.state.get(parameter, {})
        return {key: whole(value) if isinstance(value, Tensor) else value for key, value in moments.items()}

    def write_moments(self, optimizer: Optimizer, parameter: Tensor, moments: Moments) -> None:
        if not isinstance(parameter, DTensor):
            super().write_moments(optimizer, parameter, moments)
            return
        group = next(group for group in optimizer.param_groups if any(parameter is p for p in group["params"]))
        arrays = {key: value for key, value in moments.items() if getattr(value, "shape", None) == parameter.shape}
        counters = {key: value for key, value in moments.items() if key not in arrays}
        placed = place_moments(counters, local(parameter), group)
        placed |= {key: _spread_like(parameter, value) for key, value in arrays.items()}
        optimizer.state[parameter] = {key: placed[key] for key in moments}


def _nothing() -> None:
    """A released module holds whole parameters."""


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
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
