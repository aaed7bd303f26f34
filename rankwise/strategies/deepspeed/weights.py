"""The model's weights in full precision, whatever DeepSpeed computes with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.collectives import Collective
from rankwise.strategies.deepspeed import compat
from rankwise.strategies.deepspeed.building import is_sharded, is_whole
from rankwise.strategies.deepspeed.partitions import Part, Partitions


class Weights:
    """Takes the user's weights in, reads and writes them while the engine runs, and hands them back.

    DeepSpeed makes its master copy from weights that are 16-bit already, and makes none of frozen ones.
    """

    def __init__(self, module: nn.Module, collective: Collective) -> None:
        self._collective = collective
        self._dtypes: dict[Tensor, torch.dtype] = {parameter: parameter.dtype for parameter in module.parameters()}
        self._exact: dict[Tensor, tuple[Part, Tensor]] = {}
        """Unrounded values, of the parameters that have no master copy."""
        self._versions: dict[Tensor, int] = {}
        self._partitions: Partitions | None = None
        self._engine: Any = None

    def load_from_module(self, dtype: torch.dtype | None, sharder: Any = None) -> None:
        """Give all ranks the values of rank zero, in ``dtype``. With a ``sharder``, each keeps only its part."""
        parameter: Any
        for parameter in self._dtypes:
            if is_sharded(parameter):
                whole = _gathered(parameter).to(self._dtypes[parameter])
                compat.clean_parameter(parameter)
            else:
                whole = parameter.data.to(self._collective.device).contiguous()
                self._collective.broadcast_(whole)
            parameter.grad = None
            parameter.data = whole.to(dtype) if dtype and whole.is_floating_point() else whole
            if parameter.dtype is not whole.dtype:
                # Stages 1 and 2 have yet to say which part is ours.
                part = Part.even(whole.shape, self._collective) if sharder else Part(whole.shape, 0, whole.numel())
                self._exact[parameter] = part, part.of_whole(whole).to("cpu", copy=sharder is not None)
            if sharder is not None:
                sharder._convert_to_zero_parameters([parameter])

    def bind(self, engine: Any, partitions: Partitions | None) -> None:
        """Put the unrounded values into the master copy that the engine has made."""
        self._engine, self._partitions = engine, partitions
        if partitions is not None:
            self._unround_masters(partitions)
            self._versions = {p: p._version for p in partitions.parts if not is_sharded(p)}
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

    def adopt_edits(self) -> None:
        """Carry a user's in-place changes, such as a clamp, over to the master copy. The step would undo them."""
        for parameter, version in self._versions.items():
            if parameter._version != version:
                assert self._partitions is not None
                self._versions[parameter] = parameter._version
                part = self._partitions.parts[parameter]
                master = part.of_block(self._partitions.blocks[0].detach())
                master.copy_(_unrounded(part.of_whole(parameter).to(master.device), master))

    def read(self, parameter: Any) -> Tensor:
        if self._partitions is not None and parameter in self._partitions.parts:
            if self._versions.get(parameter, parameter._version) != parameter._version:
                self.adopt_edits()
            part = self._partitions.parts[parameter]
            with self._partitions.opened(part.block) as master:
                return part.assemble(part.of_block(master), self._collective)
        if is_sharded(parameter) and parameter.ds_status.name == "INFLIGHT":  # prefetched for a layer that did not run
            self._engine.optimizer.empty_partition_cache()
        current = _gathered(parameter)
        if parameter not in self._exact:
            return current
        part, values = self._exact[parameter]
        return _unrounded(current, part.assemble(values, self._collective))

    def write(self, parameter: Any, value: Tensor) -> None:
        if is_sharded(parameter):
            if parameter.ds_status.name != "NOT_AVAILABLE":
                self._engine.optimizer.empty_partition_cache()
            parameter.all_gather()
        parameter.data.copy_(value)
        if is_sharded(parameter):
            parameter.partition(has_been_updated=True)
        if self._partitions is not None and parameter in self._partitions.parts:
            part = self._partitions.parts[parameter]
            with self._partitions.opened(part.block, write=True) as master:
                part.of_block(master).copy_(part.of_whole(value))
        elif parameter in self._exact:
            part, values = self._exact[parameter]
            values.copy_(part.of_whole(value))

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


def _gathered(parameter: Any) -> Tensor:
    """The whole of the values that the model computes with."""
    if is_whole(parameter):
        return parameter.data  # type: ignore[no-any-return]
    parameter.all_gather()
    whole: Tensor = parameter.data.clone()
    parameter.partition()
    return whole


def _unrounded(current: Tensor, exact: Tensor) -> Tensor:
    """``exact``, except where ``current`` is no longer its rounding."""
    return torch.where(current == exact.to(current.dtype), exact, current.to(exact.dtype))
