"""Where DeepSpeed keeps this rank's part of each parameter and of its gradient."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rankwise.collectives import Collective

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


@dataclass(frozen=True, slots=True)
class Part:
    """Elements ``start`` to ``start + size`` of a flattened parameter, at ``offset`` in one of the master blocks."""

    shape: torch.Size
    start: int
    size: int
    block: int = 0
    offset: int = 0

    @classmethod
    def even(cls, shape: torch.Size, collective: Collective, block: int = 0, offset: int = 0) -> Part:
        """This rank's, where all ranks but the last get the same number of elements."""
        share = -(-shape.numel() // collective.size)
        start = min(share * collective.rank, shape.numel())
        return cls(shape, start, min(share, shape.numel() - start), block, offset)

    def of_whole(self, whole: Tensor) -> Tensor:
        return whole.detach().reshape(-1).narrow(0, self.start, self.size)

    def of_block(self, block: Tensor) -> Tensor:
        return block.narrow(0, self.offset, self.size)

    def assemble(self, own: Tensor, collective: Collective) -> Tensor:
        """The whole tensor, from every rank's part."""
        with torch.inference_mode(False):
            whole = torch.zeros(self.shape, dtype=own.dtype, device=collective.device)
        self.of_whole(whole).copy_(own[: self.size])
        collective.reduce_(whole, "sum")
        return whole


class Partitions(ABC):
    """The layout of one of DeepSpeed's ZeRO optimizers, which has been given a single parameter group."""

    parts: dict[Tensor, Part]
    blocks: list[Tensor]
    """The flat float32 master weights."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        self.engine = engine
        self.zero = engine.optimizer

    def is_swapped(self, block: int) -> bool:
        return False

    @contextmanager
    def opened(self, block: int, *, write: bool = False) -> Iterator[Tensor]:
        """A master block in memory, with its optimizer state."""
        if is_swapped := self.is_swapped(block):
            self.zero._optimizer_states_and_gradient_swap_in(block)
        yield self.blocks[block].detach()
        if is_swapped:
            self.zero._writeback_swap_state(block, write_opt_state=write, write_gradients=False)

    @abstractmethod
    def computing(self, block: int) -> Tensor | None:
        """What the model computes with, laid out as that master block. None if it is on disk."""

    @abstractmethod
    def gradients(self, parameters: list[Tensor]) -> list[Tensor]:
        """This rank's parts of the finished gradients, still scaled. Only for reading."""

    @abstractmethod
    def finish(self) -> None:
        """Complete the gradients, after a backward pass that was not marked as a step's last."""

    @abstractmethod
    def discard(self) -> None:
        """Forget the gradients, as DeepSpeed does after an overflow."""


class FlatPartitions(Partitions):
    """Stages 1 and 2: all parameters end to end, cut into one stretch a rank."""

    def __init__(self, engine: DeepSpeedEngine, collective: Collective) -> None:
        super().__init__(engine)
        zero = self.zero
        self.blocks = zero.single_partition_of_fp32_groups
        first = collective.rank * zero.partition_size[0]
        last = first + zero.partition_size[0]
        self.parts = {}
        for parameter, position in zip(
            zero.round_robin_bit16_groups[0], zero.round_robin_bit16_offsets[0], strict=True
        ):
            begin, end = max(position, first), min(position + parameter.numel(), last)
            here = (begin - position, end - begin, 0, begin - first) if begin < end else (0, 0)
            self.parts[parameter] = Part(parameter.shape, *here)
        master, weights = self.blocks[0], zero.parallel_partitioned_bit16_groups[0][collective.rank]
        self._weights: Tensor = weights
        if (master.dtype, master.device) == (weights.dtype, weights.device):
            master.data = weights.data  # float32 weights need no second copy

    def computing(self, block: int) -> Tensor:
        return self._weights

    def gradients(self, parameters: list[Tensor]) -> list[Tensor]:
        zero = self.zero
        if zero.cpu_offload:
            zero._wait_for_offload_copies()
        pieces: list[Any] = [self.blocks[0].grad] if zero.cpu_offload else list(zero.averaged_gradients[0])
        starts = [0, *accumulate(piece.numel() for piece in pieces[:-1])]
        found = []
        for parameter in parameters:
            part = self.parts[parameter]
            index = bisect_right(starts, part.offset) - 1
            found.append(pieces[index].reshape(-1).narrow(0, part.offset - starts[index], part.size))
        return found

    def finish(self) -> None:
        self.engine.set_gradient_accumulation_boundary(True)
        if self.zero.partition_gradients:
            self.zero.finalize_gradient_accumulation_boundary()
        else:
            self.zero.setup_buckets()  # on a rank that ran no backward pass
            self.engine.allreduce_gradients()

    def discard(self) -> None:
        zero = self.zero
        zero.zero_grad()
        zero._release_preflattened_grad_buffers()
        zero.averaged_gradients[0] = zero.all_grad_tensors[0] = None
        if zero.cpu_offload:
            zero.reset_cpu_buffers()
            zero._offload_accumulated_param_ids.clear()
            zero._offload_partition_only_param_ids.clear()
            zero._offload_unpublished_param_ids.clear()


class ParameterPartitions(Partitions):
    """Stage 3: every parameter cut into one part a rank."""

    def __init__(self, engine: DeepSpeedEngine, collective: Collective) -> None:
        super().__init__(engine)
        self.blocks = self.zero.fp32_partitioned_groups_flat
        self.parts = {}
        for group in self.zero.fp16_groups:
            for parameter in group:
                block, offset, _ = self.zero.grad_position[parameter.ds_id]
                self.parts[parameter] = Part.even(parameter.ds_shape, collective, block, offset)

    def is_swapped(self, block: int) -> bool:
        return bool(self.zero._swappable_optimizer_subgroup(block))

    def computing(self, block: int) -> Tensor | None:
        values: Tensor | None = self.zero.fp16_partitioned_groups_flat[block]
        return values

    def gradients(self, parameters: list[Any]) -> list[Tensor]:
        by_id = self.zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        return [by_id[parameter.ds_id][: self.parts[parameter].size] for parameter in parameters]

    def finish(self) -> None:
        self.engine.set_gradient_accumulation_boundary(True)
        self.zero.finalize_gradient_accumulation_boundary()
        self.zero._fill_missing_grad_partitions()  # which still hold an earlier pass's gradients

    def discard(self) -> None:
        self.zero.zero_grad()
