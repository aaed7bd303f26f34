"""A copy of the training state, spread over the ranks a tensor at a time."""

from __future__ import annotations

import io
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.checkpoints import layout
from rankwise.checkpoints.deferred import Deferred, rewrite
from rankwise.checkpoints.failures import reported
from rankwise.checkpoints.scratch import Scratch, is_plain, is_worth_a_file
from rankwise.checkpoints.state import PartitionedState, TrainingState
from rankwise.collectives import Collective
from rankwise.containers import copy_to_cpu
from rankwise.errors import CheckpointError

OUTLINE = "checkpoint"
"""The entry that holds the checkpoint's dict, with references in place of its large tensors."""
REFERENCE = "rankwise-tensor:"
_Keys = dict[str, tuple[int, str]]
"""For each assigned tensor that hooks left in the checkpoint: its owner, and the key to write it under."""


class Snapshot:
    """Each tensor is copied by the rank that holds the fewest bytes so far. Every method is collective."""

    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        self._loads = [0] * collective.size
        self._owners: dict[str, int] = {}
        self._share: dict[str, Tensor] = {}
        self._sealed = False
        self._scratch = Scratch()

    def weights(self, state: TrainingState) -> dict[str, Any]:
        partitioned = isinstance(state, PartitionedState)
        parameters = {id(parameter) for parameter in state.module.parameters()}
        entries = state.entries()
        weights = entries if partitioned else state.weights()
        assigned: dict[int, object] = {}
        for name, live in list(entries.items()):
            if id(live) not in parameters or name not in weights or nn.parameter.is_lazy(live):
                continue  # buffers may differ among ranks, so rank zero's are the ones to save
            if id(live) not in assigned:
                whole = state.read_weight(live) if partitioned else weights[name]
                assigned[id(live)] = self._assign("", whole, replicated=not partitioned)
            weights[name] = assigned[id(live)]
        return weights

    def optimizer_state(self, state: TrainingState, optimizer: Optimizer) -> dict[str, Any]:
        if isinstance(state, PartitionedState):
            return state.gather_optimizer_state(optimizer, partial(rewrite, partial(self._assign, replicated=False)))
        if hasattr(optimizer, "consolidate_state_dict"):  # it gives its state to rank zero alone
            return state.optimizer_state(optimizer, keep=self._collective.rank == 0)
        whole = state.optimizer_state(optimizer)
        return {**whole, "state": rewrite(partial(self._assign, replicated=True), whole.get("state", {}))}

    def _assign(self, _: str, value: object, *, replicated: bool) -> object:
        if not _is_array(value):
            return copy_to_cpu(value) if isinstance(value, Tensor) else value
        number = str(len(self._owners))
        owner = self._owners[number] = self._loads.index(min(self._loads))
        self._loads[owner] += value.numel() * value.element_size()
        if owner == self._collective.rank:
            # Where the ranks train on the CPU, a share in memory would almost double what sharding has left them.
            in_file = not replicated and self._collective.device.type == "cpu" and is_worth_a_file(value)
            self._share[number] = self._scratch.copy(value) if in_file else _copy(value)
        fetch = partial(_copy, value) if replicated else partial(self._from_owner, number, value.shape, value.dtype)
        return Deferred.of(number, value.shape, value.dtype, fetch)

    def _from_owner(self, number: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if self._sealed:
            raise CheckpointError(
                "a hook put a sharded tensor inside an object of its own. Keep it in a dict or list, or clone() it."
            )
        owned = self._share.get(number)
        tensor = torch.empty(shape, dtype=dtype, device="cpu") if owned is None else owned.clone()
        self._collective.broadcast_(tensor, self._owners[number])
        return tensor

    def seal(self, checkpoint: dict[str, Any], path: object) -> dict[str, Tensor]:
        """What this rank must write, by key. As in a single file, rank zero's ``checkpoint`` decides what is saved."""
        self._sealed = True
        with reported("save", path, self._collective):
            entries, keys = self._outline(checkpoint) if self._collective.rank == 0 else ({}, {})
        keys = self._collective.broadcast(keys)
        share, self._share = self._share, {}
        mine = {number: key for number, (owner, key) in keys.items() if owner == self._collective.rank}
        with reported("save", path, self._collective):
            if not mine.keys() <= share.keys():
                raise CheckpointError("the ranks hold different models or optimizers. Use checkpoint_format='single'.")
        return entries | {key: share[number] for number, key in mine.items()}

    def _outline(self, checkpoint: dict[str, Any]) -> tuple[dict[str, Tensor], _Keys]:
        """What rank zero writes besides its share, and the keys of all shares."""
        entries: dict[str, Tensor] = {}
        keys: _Keys = {}
        taken = {OUTLINE}
        copied: dict[tuple[Any, ...], str] = {}

        def claim(path: str) -> str:
            while path in taken:  # {"a.b": x} and {"a": {"b": y}} have the same path
                path += "'"
            taken.add(path)
            return path

        def refer(path: str, leaf: object) -> object:
            if isinstance(leaf, Deferred):
                if leaf.fetched is None:
                    if leaf.key not in keys:
                        keys[leaf.key] = (self._owners[leaf.key], claim(path))
                    return REFERENCE + keys[leaf.key][1]
                leaf = leaf.fetched
            if not (_is_array(leaf) and path.partition(".")[0] in (layout.WEIGHTS, layout.OPTIMIZERS)):
                return leaf
            memory = (leaf.device, leaf.data_ptr() or id(leaf), leaf.shape, leaf.stride(), leaf.dtype)
            if memory not in copied:  # tied weights are stored once
                copied[memory] = claim(path)
                entries[copied[memory]] = _copy(leaf)
            return REFERENCE + copied[memory]

        buffer = io.BytesIO()
        torch.save(rewrite(refer, checkpoint), buffer)
        entries[OUTLINE] = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
        return entries, keys


def _is_array(value: object) -> TypeGuard[Tensor]:
    """Scalars, and sparse, quantised or other special tensors, stay inside the outline."""
    return is_plain(value) and value.ndim > 0 and value.numel() > 0


def _copy(array: Tensor) -> Tensor:
    return array.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
