"""Whole tensors from ``fully_shard``'s, and back."""

import math
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard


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
        mesh, cuts = target.device_mesh, _cuts(target)
        # FSDP's placement is a strided one where it cuts the rows that tensor parallelism has left.
        for axis in sorted(cuts, key=lambda axis: type(target.placements[axis]) is not Shard):
            size = -(-value.shape[cuts[axis]] // mesh.size(axis))
            start = size * mesh.get_local_rank(axis)
            value = value[(slice(None),) * cuts[axis] + (slice(start, start + size),)]
        if not value.numel():
            return
    local(target).detach().copy_(value)


def count_of_parts(tensor: Tensor) -> int:
    """Into how many different parts the ranks have divided it."""
    return math.prod(map(tensor.device_mesh.size, _cuts(tensor))) if isinstance(tensor, DTensor) else 1


def is_split_among(tensor: Tensor, ranks: Collection[int]) -> bool:
    """Whether ``ranks``, this one among them, hold different parts."""
    groups = map(tensor.device_mesh.get_group, _cuts(tensor)) if isinstance(tensor, DTensor) else ()
    return any(len(set(dist.get_process_group_ranks(group)).intersection(ranks)) > 1 for group in groups)


def _cuts(tensor: DTensor) -> dict[int, int]:
    """For each axis of the mesh along which it is divided, the dimension that is."""
    placements: Any = tensor.placements
    return {axis: each.dim % tensor.dim() for axis, each in enumerate(placements) if hasattr(each, "dim")}


def spread_like(parameter: DTensor, value: Tensor) -> Tensor:
    spread = torch.empty_like(parameter.detach())
    fill(spread, value)
    return spread
