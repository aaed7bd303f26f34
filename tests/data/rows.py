"""Data whose rows are their own ids, samplers as projects write them, and a way to run on several ranks."""

import os
import random
import warnings
from contextlib import contextmanager

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler, get_worker_info

import rankwise
from tests.flags import SPAWNED


def flags(devices, strategy="ddp"):
    if devices == 1 and strategy == "ddp":
        return {"accelerator": "cpu", "devices": 1}
    return SPAWNED | {"devices": devices, "strategy": strategy}


def on_ranks(devices, function, *args, strategy="ddp", **options):
    """Every rank's result of ``function(strategy, *args)``."""
    return rankwise.connect(**flags(devices, strategy), **options).launch(_gathered, function, args)


def _gathered(strategy, function, args):
    return strategy.gather_objects(function(strategy, *args))


def seed(value):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def ids(batches):
    return [batch.tolist() for batch in batches]


def steps(by_rank):
    """Each step's global batch, from each rank's batches."""
    return [[row for batch in step for row in batch] for step in zip(*by_rank, strict=True)]


def flat(batches):
    return [row for batch in batches for row in batch]


@contextmanager
def our_warnings():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [
        str(warning.message) for warning in caught if warning.filename.startswith(rankwise.__path__[0] + os.sep)
    ]


class Rows(Dataset):
    def __init__(self, length):
        self.length = length
        self.read = []

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        if isinstance(row, list):
            return torch.tensor([self[one] for one in row])
        self.read.append(int(row))
        return int(row)


class Stream(IterableDataset):
    def __init__(self, rows, *, by_worker=False):
        self.rows = list(rows)
        self.by_worker = by_worker

    def __iter__(self):
        info = get_worker_info() if self.by_worker else None
        yield from self.rows if info is None else self.rows[info.id :: info.num_workers]


class StatefulStream(IterableDataset):
    def __init__(self, rows):
        self.rows = list(rows)
        self.place = 0
        self.read = []

    def __iter__(self):
        while self.place < len(self.rows):
            self.place += 1
            self.read.append(self.rows[self.place - 1])
            yield self.rows[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class OwnGenerator(Sampler):
    def __init__(self, length, seed=None):
        self.length = length
        self.generator = np.random.default_rng(seed)

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(self.generator.permutation(self.length))


class Entropy(OwnGenerator):
    """No saved state can bring its order back."""

    def __iter__(self):
        return iter(np.random.default_rng().permutation(self.length).tolist())


class CountsItsEpochs(OwnGenerator):
    def __init__(self, length):
        self.length, self.passes = length, 0

    def __iter__(self):
        self.passes += 1
        yield from np.random.default_rng(self.passes).permutation(self.length).tolist()


class Endless(Sampler):
    def __init__(self, length):
        self.length = length
        self.generator = torch.Generator().manual_seed(5)

    def __iter__(self):
        while True:
            yield from torch.randperm(self.length, generator=self.generator).tolist()


class Buckets:
    """A batch sampler with batches of 1 to 3 rows, in an order that depends on the epoch."""

    def __init__(self, length):
        rows, self.batches, self.epoch = list(range(length)), [], 0
        while rows:
            size = len(self.batches) % 3 + 1
            self.batches.append(rows[:size])
            del rows[:size]

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(self.batches, len(self.batches)))
