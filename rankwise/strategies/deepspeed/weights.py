"""The model's weights in full precision, whatever DeepSpeed computes with."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rankwise.checkpoints.scratch import is_mapped
from rankwise.collectives import Collective
from rankwise.strategies.deepspeed import compat
from rankwise.strategies.deepspeed.building import Sharded, is_sharded, is_whole
from rankwise.strategies.deepspeed.gathering import Gathering
from rankwise.strategies.deepspeed.partitions import Part, Partitions

if TYPE_CHECKING:
    from deepspeed.runtime.zero import Init


class Weights:
    """Takes the user's weights in, reads and writes them while the engine runs, and hands them back.

    DeepSpeed makes its master copy from weights that are 16-bit already, and makes none of frozen ones.
    """

    def __init__(self, module: nn.Module, collective: Collective, *, gathers_lossily: bool) -> None:
        self._collective = collective
        self._dtypes: dict[Tensor, torch.dtype] = {parameter: parameter.dtype for parameter in module.parameters()}
        self._exact: dict[Tensor, tuple[Part, Tensor]] = {}
        """Unrounded values, of the parameters that have no master copy."""
        self._written: set[Tensor] = set()
        self._partitions: Partitions | None = None
        self._gathering: Gathering | None = None
        self.gathers_lossily = gathers_lossily
        """Stage 3 quantises weights on their way, so a whole parameter is not what the shards hold."""

    def load_from_module(self, dtype: torch.dtype | None, sharder: Init | None) -> None:
        """Give all ranks the values of rank zero, in ``dtype``. With a ``sharder``, each keeps only its part."""
        for parameter in self._dtypes:
            if is_sharded(parameter):
                whole = _gathered(parameter).to(self._dtypes[parameter])
                compat.clean_parameter(parameter)
            else:
                # Edited pages of a file would stay in memory for as long as any of it is mapped.
                whole = parameter.data.to(self._collective.device, copy=is_mapped(parameter.data)).contiguous()
                self._collective.broadcast_(whole)
            parameter.grad = None
            parameter.data = whole.to(dtype) if dtype and whole.is_floating_point() else whole
            if parameter.dtype is not whole.dtype:
                # Stages 1 and 2 have yet to say which part is ours.
                part = Part.even(whole.shape, self._collective) if sharder else Part(whole.shape, 0, whole.numel())
                self._exact[parameter] = part, part.of_whole(whole).to("cpu", copy=sharder is not None)
            if sharder is not None:
                sharder._convert_to_zero_parameters([parameter])

    def bind(self, gathering: Gathering | None, partitions: Partitions | None) -> None:
        """Put the unrounded values into the master copy that the engine has made."""
        self._gathering, self._partitions = gathering, partitions
        if partitions is not None:
            self._unround_masters(partitions)
        for parameter, (kept, values) in self._exact.items():
            part = Part.even(kept.shape, self._collective)
            self._exact[parameter] = part, values[part.start - kept.start :][: part.size].clone()

    def _unround_masters(self, partitions: Partitions) -> None:
        for block in range(len(partitions.blocks)):
            rounded = [p for p, part in partitions.parts.items() if part.block == block and p in self._exact]
            with partitions.opened(block, write=True) as master:
                for parameter in rounded:
                    (kept, values), part = self._exact.pop(parameter), partitions.parts[parameter]
                    part.of_block(master).copy_(values[part.start - kept.start :][: part.size])

    def holds(self, parameter: Tensor) -> bool:
        return parameter in self._dtypes

    def users_dtype(self, parameter: Tensor) -> torch.dtype:
        return self._dtypes.get(parameter, parameter.dtype)

    def is_rounded(self, parameter: Tensor) -> bool:
        return self.users_dtype(parameter) is not parameter.dtype

    @property
    def rounded_frozen(self) -> list[Tensor]:
        return list(self._exact)

    def take_written(self) -> set[Tensor]:
        """The parameters that ``write`` has set since the last call."""
        written, self._written = self._written, set()
        return written

    def read(self, parameter: Tensor) -> Tensor:
        """Collective: the whole parameter, with any edits that have yet to reach the master copy."""
        if self._partitions is not None and parameter in self._partitions.parts:
            part = self._partitions.parts[parameter]
            with self._partitions.opened(part.block) as block:
                master = part.of_block(block)
                if is_whole(parameter) and not self.gathers_lossily:
                    master = unrounded(part.of_whole(parameter).to(master.device), master)
                elif (shard := held_part(parameter)) is not None:
                    master = unrounded(shard[: part.size].to(master.device), master)
                return part.assemble(master, self._collective)
        current = self.current(parameter)
        if parameter not in self._exact:
            return current
        part, values = self._exact[parameter]
        return unrounded(current, part.assemble(values, self._collective))

    def current(self, parameter: Tensor) -> Tensor:
        """Collective: the whole of the values that the model computes with."""
        self._drop_if_prefetched(parameter)
        return _gathered(parameter)

    @torch.no_grad()
    def write(self, parameter: Tensor, value: Tensor) -> None:
        """Communicates only for a shard that is on disk."""
        self._written.add(parameter)
        self._drop_if_prefetched(parameter)
        if is_whole(parameter):
            parameter.data.copy_(value)
        if is_sharded(parameter):
            self._write_shard(parameter, value)
        if self._partitions is not None and parameter in self._partitions.parts:
            part = self._partitions.parts[parameter]
            with self._partitions.opened(part.block, write=True) as master:
                part.of_block(master).copy_(part.of_whole(value))
        elif parameter in self._exact:
            part, values = self._exact[parameter]
            values.copy_(part.of_whole(value))

    def _write_shard(self, parameter: Sharded, value: Tensor) -> None:
        if parameter.ds_tensor.final_location == "nvme" or parameter.ds_secondary_tensor is not None:
            parameter.all_gather()
            parameter.data.copy_(value)
            parameter.partition(has_been_updated=True)
        else:
            part = Part.even(parameter.ds_shape, self._collective)
            parameter.ds_tensor[: part.size].copy_(part.of_whole(value))

    def _drop_if_prefetched(self, parameter: Tensor) -> None:
        if self._gathering is not None and is_sharded(parameter) and parameter.ds_status.name == "INFLIGHT":
            self._gathering.drop_prefetched()

    def collect(self, copy: Callable[[Tensor], Tensor]) -> dict[Tensor, Tensor]:
        """A copy of every parameter, whole and in the user's dtype."""
        return {parameter: copy(self.read(parameter).to(dtype)) for parameter, dtype in self._dtypes.items()}

    def restore_module(self, values: dict[Tensor, Tensor]) -> None:
        """Make ordinary parameters again. Those without a value stay as good as they can be without other ranks."""
        for parameter, dtype in self._dtypes.items():
            parameter.grad = None
            if parameter in values or not is_sharded(parameter):
                parameter.data = values[parameter] if parameter in values else parameter.data.to(dtype, copy=True)
                compat.clean_parameter(parameter)


def _gathered(parameter: Tensor) -> Tensor:
    """The whole of the values that the model computes with."""
    if not is_sharded(parameter) or is_whole(parameter):
        return parameter.data
    parameter.all_gather()
    whole = parameter.data.clone()
    parameter.partition()
    return whole


def held_part(parameter: Tensor) -> Tensor | None:
    """This rank's shard or, below stage 3, the whole parameter. None if it is on disk."""
    if not is_sharded(parameter):
        return parameter.detach()
    part: Tensor = parameter.ds_tensor
    return part if part.numel() == parameter.ds_tensor.ds_numel else None


def unrounded(current: Tensor, exact: Tensor) -> Tensor:
    """``exact``, except where ``current`` is no longer its rounding."""
    return torch.where(current == exact.to(current.dtype), exact, current.to(exact.dtype))
