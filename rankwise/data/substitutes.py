"""The samplers that stand in for a map-style loader's own."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, SequentialSampler

from rankwise.context import RankContext
from rankwise.data import randomness
from rankwise.data.inspection import Source, has_own_iter, iterate
from rankwise.data.purpose import Purpose, batch_split_for
from rankwise.data.splitting import BatchSplit, RankBatch, Tail


class Part:
    """The sampler of a split loader when users iterate it themselves: this rank's part of this rank's own draw."""

    def __init__(self, source: Source, batch_split: BatchSplit) -> None:
        self.source = source
        self.batch_split = batch_split
        self.users_sampler = source.outer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("source", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.source.outer, name)

    def __len__(self) -> int:
        return self.batch_split.steps(len(self.source.sampler))

    def __iter__(self) -> Iterator[Any]:
        yield from self.batches_of(iterate(self.source.sampler))

    def batches_of(self, units: Iterator[Any]) -> Iterator[Any]:
        for rank_batch in self.batch_split.batches(lambda count: list(islice(units, count))):
            if not rank_batch.filler:
                yield indices_of(self.source, rank_batch)


class RankSampler(DistributedSampler[Any]):
    """What a split loader shows as its ``sampler``. The attributes of the user's own come before the usual ones.

    It yields rows or, with ``of_rows=False``, whatever the loader without a batch size hands to its dataset.
    """

    users_sampler: Any

    def __init__(self, part: Part, dataset: Dataset[Any], *, of_rows: bool) -> None:
        own = part.source.sampler if of_rows else part.source.outer
        usual = {"dataset": dataset, "epoch": 0, "seed": 0, "drop_last": False}
        usual["shuffle"] = not isinstance(part.source.sampler, SequentialSampler)
        vars(self).update(_part=part, _of_rows=of_rows, _usual=usual, users_sampler=own)
        vars(self).update(rank=part.batch_split.index, num_replicas=part.batch_split.count)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("users_sampler", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        if name == "num_samples":
            return len(self)
        if name == "total_size":
            is_even = self._part.batch_split.tail in (Tail.PAD, Tail.DROP)
            return len(self) * self.num_replicas if is_even else len(self.users_sampler)
        if name in self._usual:
            return getattr(self.users_sampler, name, self._usual[name])
        return getattr(self.users_sampler, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.users_sampler, name, value)

    def set_epoch(self, epoch: int) -> None:
        self._usual["epoch"] = epoch
        if hasattr(self.users_sampler, "set_epoch"):
            self.users_sampler.set_epoch(epoch)

    def __len__(self) -> int:
        if not self._of_rows:
            return len(self._part)
        return sum(map(len, self._part.batches_of(iter(range(len(self.users_sampler))))))

    def __iter__(self) -> Iterator[Any]:
        source = self._part.source
        batches = iter(self._part)
        if source.is_torchs and self.shuffle:  # so that the ranks' parts fit together, whatever their seeds
            sampler = copy.copy(source.sampler)
            sampler.generator = torch.Generator().manual_seed(self.seed + self.epoch)
            batches = self._part.batches_of(iter(sampler))
        return chain.from_iterable(batches) if self._of_rows else batches


class SamplerOverride:
    """The sampler while a loop reads. Persistent workers hold on to it, so it serves whoever else iterates too."""

    def __init__(self, usual: Any) -> None:
        self._usual = usual
        self.indices: Callable[[], Iterator[Any]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"indices": None}  # a worker that is spawned may be sent its own loader

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self._usual, name)

    def __len__(self) -> int:
        return len(self._usual)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._usual) if self.indices is None else self.indices()


def indices_of(source: Source, rank_batch: RankBatch) -> Any:
    return rank_batch.units[0] if source.size is None else list(rank_batch.units)


def split_copy(loader: DataLoader[Any], context: RankContext, purpose: Purpose) -> DataLoader[Any]:
    """A copy with this rank's part as its sampler. A subclass's constructor is not called again."""
    source = Source.of(loader)
    part = Part(source, batch_split_for(context, purpose, source.size, source.drop_last))
    split = copy.copy(loader)
    vars(split).update({source.attribute: part, "_iterator": None})
    if source.attribute == "sampler":
        vars(split)["sampler"] = RankSampler(part, loader.dataset, of_rows=False)
    elif source.size is not None:
        vars(part)["sampler"] = rows = RankSampler(part, loader.dataset, of_rows=True)
        if loader.sampler is source.sampler:
            vars(split)["sampler"] = rows
    return split


def follows_its_sampler(loader: DataLoader[Any]) -> bool:
    """Whether a subclass takes its rows from the sampler, and not from loaders or a scheme of its own."""
    if not has_own_iter(loader):
        return True
    source, asked = Source.of(loader), 0

    def no_rows() -> Iterator[Any]:
        nonlocal asked
        asked += 1
        if asked > 8:
            raise LookupError  # ends an __iter__ that would start over for ever
        return iter(())

    trial = copy.copy(loader)
    override = SamplerOverride(source.outer)
    override.indices = no_rows
    vars(trial).update({source.attribute: override, "_iterator": None, "num_workers": 0, "timeout": 0})
    with randomness.set_aside():
        try:
            next(iter(trial), None)
        except Exception:
            if not asked:  # otherwise it only stumbled over having no batch
                raise
    return asked > 0
