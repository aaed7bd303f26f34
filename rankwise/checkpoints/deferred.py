"""Tensors whose values are elsewhere: on another rank, or still in storage."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rankwise.containers import map_leaves

_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.element_size),
}


class Deferred(Tensor):
    """Stands in a sharded checkpoint's dict, so that hooks can drop and rename entries without holding them.

    Any use of its values fetches them and keeps them, so a hook that computes with it or edits it works too.
    """

    key: str
    fetch: Callable[[], Tensor]
    fetched: Tensor | None

    @classmethod
    def of(cls, key: str, shape: Sequence[int], dtype: torch.dtype, fetch: Callable[[], Tensor]) -> Deferred:
        deferred = torch.empty(shape, dtype=dtype, device="meta").as_subclass(cls)
        deferred.key, deferred.fetch, deferred.fetched = key, fetch, None
        return deferred

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in _DESCRIPTIONS and isinstance(args[0], cls) and args[0].fetched is None:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        args, kwargs = map_leaves(_kept, (args, kwargs or {}), lambda leaf: isinstance(leaf, cls))
        return func(*args, **(kwargs or {}))


def _kept(deferred: Deferred) -> Tensor:
    if deferred.fetched is None:
        deferred.fetched = deferred.fetch()
    return deferred.fetched


def fetch_all(value: object, place: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
    """``value`` with real tensors, which only the result holds on to. Each goes through ``place`` as it arrives."""
    shared: dict[str, Tensor] = {}

    def fetch(_: str, leaf: object) -> object:
        if not isinstance(leaf, Deferred):
            return leaf
        if leaf.fetched is not None:
            return leaf.fetched
        if leaf.key not in shared:
            shared[leaf.key] = place(leaf.fetch())
        return shared[leaf.key]

    return rewrite(fetch, value)


def rewrite(function: Callable[[str, Any], Any], value: Any, path: str = "") -> Any:
    """``value`` with ``function(dotted path, leaf)`` for its leaves. Users' own container classes count as leaves."""
    prefix = f"{path}." if path else ""
    if type(value) in (dict, OrderedDict):
        rewritten = copy.copy(value)  # keeps a state dict's _metadata
        rewritten.update({key: rewrite(function, item, f"{prefix}{key}") for key, item in value.items()})
        return rewritten
    if type(value) in (list, tuple):
        return type(value)(rewrite(function, item, f"{prefix}{index}") for index, item in enumerate(value))
    return function(path, value)


def leaves(value: object) -> list[tuple[str, Any]]:
    """Each leaf with its dotted path."""
    found: list[tuple[str, Any]] = []
    rewrite(lambda path, leaf: found.append((path, leaf)), value)
    return found
