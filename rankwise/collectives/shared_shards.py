"""The sharded engines' gathers of weights and reductions of gradients, through shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.collectives.base import Collective
from rankwise.collectives.shared_memory import SharedMemory
from rankwise.collectives.torch_group import TorchCollective
from rankwise.diagnostics.activity import operation

_SHARD_TAG = -2


def shared_memory_of(world: Collective) -> SharedMemory | None:
    """The segment through which an engine's own tensors can go, if they are on the CPU of one host."""
    return world.shared if isinstance(world, TorchCollective) and world.device.type == "cpu" else None


class _Finished:
    def wait(self) -> bool:
        return True


class _SharedCall:
    """Stands in for one of torch's collectives, and leaves to it what shared memory cannot carry.

    It ends before it returns, even with ``async_op``: on the CPU there is no idle hardware to overlap with.
    """

    def __init__(self, shared: SharedMemory, stock: Callable[..., object]) -> None:
        self._shared, self.stock = shared, stock

    def _carries(self, output: Tensor, source: Tensor, group: dist.ProcessGroup | None) -> bool:
        return (
            dist.get_world_size(group) == self._shared.segment.size
            and output.dtype is source.dtype
            and all(self._shared.carries(each.detach()) and each.is_contiguous() for each in (output, source))
        )

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """FSDP asks its transport for the buffers."""
        return torch.empty(size, dtype=dtype, device=device)


class SharedAllGather(_SharedCall):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup | None, async_op: bool = False
    ) -> object:
        if not self._carries(output_tensor, input_tensor, group):
            return self.stock(output_tensor, input_tensor, group=group, async_op=async_op)
        with operation("a gather of weights"):
            self._shared.all_gather(input_tensor.detach(), output_tensor, tag=_SHARD_TAG)
        return _Finished()


class SharedReduceScatter(_SharedCall):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup | None,
        op: dist.ReduceOp.RedOpType,
        async_op: bool = False,
    ) -> object:
        if op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG) or not self._carries(output_tensor, input_tensor, group):
            return self.stock(output_tensor, input_tensor, group=group, op=op, async_op=async_op)
        divisor = self._shared.segment.size if op == dist.ReduceOp.AVG else 1
        with operation("a reduction of sharded gradients"):
            self._shared.reduce_scatter(input_tensor, output_tensor, tag=_SHARD_TAG, divisor=divisor)
        return _Finished()
