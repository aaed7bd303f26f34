"""Reaching the tensors inside batches and step outputs."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def map_leaves(function: Callable[[Any], Any], value: object, is_leaf: Callable[[Any], bool]) -> Any:
    """``value`` with ``function`` applied to its leaves, through mappings, sequences and dataclasses."""
    if is_leaf(value):
        return function(value)
    if isinstance(value, Mapping):
        mapped = {key: map_leaves(function, item, is_leaf) for key, item in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return mapped
        same_type = copy.copy(value)
        for key, item in mapped.items():
            same_type[key] = item
        return same_type
    if isinstance(value, list | tuple):
        items = [map_leaves(function, item, is_leaf) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(record, field.name, map_leaves(function, getattr(value, field.name), is_leaf))
        return record
    return value


def map_tensors(function: Callable[[Tensor], Any], value: object) -> Any:
    return map_leaves(function, value, lambda leaf: isinstance(leaf, Tensor))


def leaves_in(value: object, is_leaf: Callable[[Any], bool]) -> list[Any]:
    found = []

    def note(leaf: object) -> object:
        found.append(leaf)
        return leaf

    map_leaves(note, value, is_leaf)
    return found


def tensors_in(value: object) -> list[Tensor]:
    return leaves_in(value, lambda leaf: isinstance(leaf, Tensor))


def without_mesh(tensor: Tensor) -> Tensor:
    """A ``DTensor`` that every rank holds whole, as a vocabulary-parallel loss is, as an ordinary tensor."""
    spread: Any = tensor
    is_whole = hasattr(type(tensor), "placements") and all(each.is_replicate() for each in spread.placements)
    return spread.to_local() if is_whole else tensor


def copy_to_cpu(tensor: Tensor) -> Tensor:
    """Always a copy, so that it keeps no gathered buffer alive and does not follow later steps."""
    return tensor.detach().to("cpu", copy=True)


def to_device(value: object, device: torch.device) -> Any:
    """Move everything that has a ``to`` method. Copies from pinned memory to a CUDA device do not block."""

    def move(item: Any) -> object:
        if isinstance(item, Tensor):
            return item.to(device, non_blocking=device.type == "cuda")
        moved = item.to(device)
        return item if moved is None else moved

    return map_leaves(move, value, lambda leaf: callable(getattr(leaf, "to", None)))
