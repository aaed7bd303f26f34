"""Making one batch of the ranks' batches."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rankwise.containers import leaves_in, map_leaves, tensors_in
from rankwise.data.lockstep import digest


class JoinError(Exception):
    """Says what in the batches stands in the way."""


def join(batches: Sequence[Any], samples: Sequence[bytes | None], collate: Callable[[Any], Any] | None) -> Any:
    """The batch that one process would have collated. ``samples`` are the pickled rows behind each, where known."""
    if len(batches) == 1:
        return batches[0]
    known = [each for each in samples if each is not None]
    if collate is None or len(known) < len(batches):
        return _concatenate(batches)
    whole = collate([row for each in known for row in pickle.loads(each)])
    if all(digest(collate(pickle.loads(rows))) == digest(batch) for rows, batch in zip(known, batches, strict=True)):
        return whole
    # The function draws random numbers, as one that masks tokens does, so keep what it drew for the ranks.
    try:
        return _concatenate(batches)
    except JoinError:
        for target, *parts in zip(tensors_in(whole), *map(tensors_in, batches), strict=True):
            _lay_over(target, parts)
        return whole


def concatenate_tensors(parts: Sequence[Tensor], shape: torch.Size) -> Tensor | None:
    """``parts`` joined along whichever dimension gives ``shape``."""
    for dim in range(len(shape)):
        others = {(*part.shape[:dim], *part.shape[dim + 1 :]) for part in parts if part.ndim == len(shape)}
        fits = others == {(*shape[:dim], *shape[dim + 1 :])} and all(part.ndim == len(shape) for part in parts)
        if fits and sum(part.shape[dim] for part in parts) == shape[dim]:
            return torch.cat(list(parts), dim)
    return None


def _is_leaf(value: object) -> bool:
    if isinstance(value, list | tuple):  # default_collate leaves a column of strings as it is
        return all(isinstance(item, str | bytes | int | float) for item in value)
    return hasattr(value, "shape") or isinstance(value, str | bytes | int | float)


def _concatenate(batches: Sequence[Any]) -> Any:
    columns = [leaves_in(batch, _is_leaf) for batch in batches]
    if not columns[0] or len({len(column) for column in columns}) > 1:
        raise JoinError(f"they are {type(batches[0]).__name__} objects that hold no matching tensors")
    joined = map(_concatenate_leaves, zip(*columns, strict=True))
    return map_leaves(lambda _: next(joined), batches[0], _is_leaf)


def _concatenate_leaves(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if isinstance(first, list | tuple):
        return type(first)(item for part in parts for item in part)
    if not getattr(first, "ndim", 0):
        if any(part != first for part in parts):
            raise JoinError(f"they hold single values that differ, {first} and {parts[-1]}")
        return first
    if len({part.shape[1:] for part in parts}) > 1:
        raise JoinError(f"they hold tensors of shapes {' and '.join(str(tuple(part.shape)) for part in parts)}")
    return torch.cat(list(parts)) if isinstance(first, Tensor) else torch.cat(list(map(torch.tensor, parts))).numpy()


def _lay_over(target: Tensor, parts: Sequence[Tensor]) -> None:
    """Write each rank's rows over their places in ``target``, at the end that leaves its padding where it is."""
    if target.ndim == 0 or sum(map(len, parts)) != len(target):
        raise JoinError("their collate function draws random numbers, and does not put the rows first")
    for rows, part in zip(target.split([len(part) for part in parts]), parts, strict=True):
        leading = rows[(slice(None), *(slice(size) for size in part.shape[1:]))]
        trailing = rows[(slice(None), *(slice(-size, None) for size in part.shape[1:]))]
        if leading.shape != part.shape:
            raise JoinError("their collate function pads to a random length")
        max(leading, trailing, key=lambda place: int((place == part).sum())).copy_(part)
