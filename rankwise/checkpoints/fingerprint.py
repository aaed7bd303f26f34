"""Telling cheaply, and without other ranks, whether what a checkpoint would hold has changed."""

from __future__ import annotations

import io
import pickle
import zlib
from typing import Any

import torch
from torch import Tensor

from rankwise.checkpoints.state import TrainingState
from rankwise.data.lockstep import digest

_LARGEST_COPIED_BYTES = 2**20


def fingerprint(state: TrainingState, schedulers: list[Any]) -> int | None:
    """Of this rank's part of the module, and of the learning rates. None if something cannot be read."""
    try:
        entries = state.entries()
        options = [group | {"params": None} for each in state.optimizers for group in state.groups(each)]
        pickler = _Pickler(pickled := io.BytesIO())
        pickler.held = {id(parameter): state.held_weight(parameter) for parameter in state.module.parameters()}
        pickler.dump((entries, options, [scheduler.state_dict() for scheduler in schedulers]))
    except Exception:  # a module may hold anything, and a run that never saves need not be able to
        return None
    return zlib.crc32(pickled.getbuffer())


class _Pickler(pickle.Pickler):
    held: dict[int, Tensor | None]

    def persistent_id(self, value: object) -> str | None:
        return repr(_checksum(self.held.get(id(value), value))) if isinstance(value, Tensor) else None


def _checksum(tensor: Tensor | None) -> complex | None:
    if tensor is None or type(tensor := tensor.detach()) is not Tensor or tensor.is_quantized:
        raise TypeError("not a plain tensor in memory")
    if tensor.nbytes <= _LARGEST_COPIED_BYTES:
        return digest(tensor)
    if tensor.itemsize == 1:
        tensor = tensor.view(torch.uint8)
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.sum(dtype=torch.float32 if is_half else tensor.dtype).item()  # integers wrap, and are not widened
