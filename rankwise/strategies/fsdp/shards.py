"""Whole tensors from ``fully_shard``'s, and back."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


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


def fill(target: Tensor, value: Tensor) -> None:
    """Set this rank's part from the whole value. Never communicates."""
    if isinstance(target, DTensor):
        mesh = target.device_mesh
        rows = -(-len(value) // mesh.size(mesh.ndim - 1))
        start = rows * mesh.get_local_rank(mesh.ndim - 1)
        value = value[start : start + rows]
        if not value.numel():
            return
    local(target).detach().copy_(value)


def spread_like(parameter: DTensor, value: Tensor) -> Tensor:
    spread = torch.empty_like(parameter.detach())
    fill(spread, value)
    return spread
