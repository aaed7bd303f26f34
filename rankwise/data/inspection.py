"""Looking inside users' loaders: where the order comes from, whether it is split already, what state it keeps."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice, repeat
from typing import Any, TypeGuard

from torch import Tensor, nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from rankwise.data import randomness

_TORCH_SAMPLERS = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_MOST_MEMBERS = 64  # of a list or dict: a longer one holds data, not samplers
_MOST_OBJECTS = 512


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where a map-style loader's indices come from."""

    attribute: str
    """The loader's attribute that its iterator reads."""
    outer: Any
    """That attribute's value."""
    sampler: Any
    """What yields the units to split: rows if ``size`` is set, else ready-made batches or unbatched items."""
    size: int | None = None
    drop_last: bool = False

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> Source:
        attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        return cls.behind(attribute, getattr(loader, attribute))

    @classmethod
    def behind(cls, attribute: str, outer: Iterable[Any]) -> Source:
        source = cls(attribute=attribute, outer=outer, sampler=outer)
        if _only_groups_rows(outer):
            return replace(source, sampler=outer.sampler, size=outer.batch_size, drop_last=outer.drop_last)
        return source

    @property
    def is_torchs(self) -> bool:
        """Its length is right, and the random state decides its order."""
        return type(self.sampler) in _TORCH_SAMPLERS

    @property
    def is_deterministic(self) -> bool:
        """The sampler says that its order depends on the epoch alone, so every rank can draw it, piece by piece."""
        return getattr(self.sampler, "is_deterministic", False) is True

    @property
    def starts_late(self) -> bool:
        """Nothing of the sampler runs before the first batch is asked for."""
        return inspect.isgeneratorfunction(type(self.outer).__iter__)


def _only_groups_rows(sampler: object) -> TypeGuard[BatchSampler]:
    return isinstance(sampler, BatchSampler) and type(sampler).__iter__.__module__ in (
        BatchSampler.__module__,
        "torchdata.stateful_dataloader.sampler",
    )


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def iterate(iterable: Iterable[Any]) -> Iterator[Any]:
    """An iterator that is safe to slice and loop over: many return themselves from ``__iter__``, and start over."""
    iterator = iter(iterable)
    return iterator if inspect.isgenerator(iterator) else map(next, repeat(iterator))


def is_map_style(loader: object) -> TypeGuard[DataLoader[Any]]:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def is_stateful(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def has_own_iter(loader: Iterable[Any]) -> bool:
    """Whether it may do anything other than give one batch for each entry of its sampler."""
    known = (DataLoader.__module__, "torchdata.stateful_dataloader.stateful_dataloader")
    return getattr(getattr(type(loader), "__iter__", None), "__module__", None) not in known


@contextmanager
def overlaid(loader: Iterable[Any], values: dict[str, Any]) -> Iterator[None]:
    """Change attributes for a moment, those that ``DataLoader`` forbids setting too."""
    before = {name: vars(loader)[name] for name in values.keys() & vars(loader).keys()}
    vars(loader).update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del vars(loader)[name]
        vars(loader).update(before)


def _members(value: object) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(str(key), item) for key, item in value.items()] if len(value) <= _MOST_MEMBERS else []
    if isinstance(value, list | tuple):
        return [(str(place), item) for place, item in enumerate(value)] if len(value) <= _MOST_MEMBERS else []
    members = getattr(value, "__dict__", {})
    return [(name, item) for name, item in members.items() if name != "_iterator" and "__pl_saved" not in name]


def _reachable(root: object, enter: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """``root`` and the iterables and generators that it holds, nearest first, each under the path to it."""
    pending, seen = deque([("", root)]), {id(root)}
    while pending:
        path, value = pending.popleft()
        yield path, value
        if value is not root and not enter(value):
            continue
        for name, member in _members(value):
            kind = type(member)
            holds = hasattr(kind, "__iter__") or hasattr(kind, "__getitem__") or randomness.is_generator(member)
            if holds and not isinstance(member, str | bytes | Tensor | nn.Module) and id(member) not in seen:
                seen.add(id(member))
                pending.append((f"{path}.{name}", member))


def samplers_in(root: object) -> list[Any]:
    found = islice(_reachable(root, lambda value: not isinstance(value, Dataset)), _MOST_OBJECTS)
    return [value for _, value in found if not isinstance(value, Dataset)]


def is_split_already(loader: Iterable[Any]) -> bool:
    """Whether it holds a ``DistributedSampler``, or another sampler that knows its rank, at any depth."""

    def knows_rank(sampler: object) -> bool:
        parts = getattr(sampler, "num_replicas", None) or getattr(sampler, "world_size", None)
        return isinstance(getattr(sampler, "rank", None), int) and isinstance(parts, int) and parts > 1

    return any(isinstance(sampler, DistributedSampler) or knows_rank(sampler) for sampler in samplers_in(loader))


def epoch_takers(loader: Iterable[Any]) -> list[Any]:
    """The outermost samplers with a ``set_epoch``. Passing it on is their own business."""

    def takes(value: object) -> bool:
        return not is_data(value) and callable(getattr(value, "set_epoch", None))

    def is_data(value: object) -> bool:
        return isinstance(value, Dataset) or value is getattr(loader, "dataset", None)

    found = _reachable(loader, lambda value: not (takes(value) or is_data(value)))
    return [value for _, value in islice(found, _MOST_OBJECTS) if value is not loader and takes(value)]


class _Attributes:
    """An iterable's attributes, without keeping the iterable itself alive."""

    def __init__(self, owner: object) -> None:
        self.__dict__ = owner.__dict__ if type(getattr(owner, "__dict__", None)) is dict else {}

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class Memory:
    """What a loader's sampler and dataset carry from pass to pass: their own generators, and their counters."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._samplers = [Source.of(loader).outer] if is_map_style(loader) else []
        self._roots = {
            "samplers": self._samplers,
            "data": loader.dataset if isinstance(loader, DataLoader) else _Attributes(loader),
            "generator": loader.generator if isinstance(loader, DataLoader) else None,
        }
        self._at_first = {path: getattr(owner, name) for path, (owner, name) in self._counters().items()}

    def _objects(self) -> list[tuple[str, Any]]:
        return list(islice(_reachable(self._roots, lambda value: True), _MOST_OBJECTS))

    def _counters(self) -> dict[str, tuple[Any, str]]:
        samplers = {id(sampler) for sampler in samplers_in(self._samplers)}
        return {
            f"{path}.{name}": (owner, name)
            for path, owner in self._objects()
            for name, value in getattr(owner, "__dict__", {}).items()
            if type(value) is int and (name in ("epoch", "_epoch") or id(owner) in samplers)
        }

    def capture(self) -> dict[str, Any]:
        values = {path: getattr(owner, name) for path, (owner, name) in self._counters().items()}
        return {
            "generators": {
                path: randomness.get_state(value) for path, value in self._objects() if randomness.is_generator(value)
            },
            # What never changed is a setting, which the resumed run is free to choose anew.
            "counters": {path: value for path, value in values.items() if self._at_first.get(path, value) != value},
        }

    def restore(self, state: dict[str, Any]) -> None:
        for path, value in self._objects():
            if path in state["generators"] and randomness.is_generator(value):
                randomness.set_state(value, state["generators"][path])
        for path, (owner, name) in self._counters().items():
            # The loop has just told such a sampler the epoch, which may be the one after the saved.
            if path in state["counters"] and not (
                name.endswith("epoch") and hasattr(owner, "set_epoch") and path.startswith(".samplers")
            ):
                vars(owner)[name] = state["counters"][path]

    def capture_all(self) -> dict[str, Any]:
        """With the global generators: everything that decides what a pass will yield."""
        return {"own": self.capture(), "global": randomness.capture()}

    def restore_all(self, state: dict[str, Any]) -> None:
        self.restore(state["own"])
        randomness.restore(state["global"])
