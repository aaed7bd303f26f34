"""The order of a table's rows in an epoch, drawn piece by piece so that it takes no memory."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from torch.utils.data import Sampler

CURSORS = 16
"""How many places of the table each step draws from, and so how many chunks are in use at once."""


class ChunkOrder(Sampler[int]):
    """Each row once. Without a seed they come as they are stored.

    With one, each epoch shuffles the chunks and the rows within each. Several cursors, spaced evenly over that
    sequence, each supply a fixed part of every step. So a step mixes several chunks, and a rank, which takes
    neighbouring rows of a step, reads only the chunks of its own cursors. The number of ranks does not enter.
    """

    is_deterministic = True

    def __init__(self, chunk_rows: Sequence[int], *, rows_per_step: int, seed: int | None) -> None:
        self._sizes = np.array(chunk_rows, dtype=np.int64)
        self._rows_per_step = rows_per_step
        self._seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return int(self._sizes.sum())

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self))) if self._seed is None else self._interleaved(self._seed, self.epoch)

    def _interleaved(self, seed: int, epoch: int) -> Iterator[int]:
        steps = len(self) // self._rows_per_step
        bounds = [self._rows_per_step * cursor // CURSORS for cursor in range(CURSORS + 1)]
        cursors = [self._shuffled_from(steps * bound, seed, epoch) for bound in bounds]
        shares = np.diff(bounds).tolist()
        for _ in range(steps):
            for cursor, share in zip(cursors, shares, strict=False):
                yield from islice(cursor, share)
        yield from cursors[-1]  # the rows that fill no whole step

    def _shuffled_from(self, place: int, seed: int, epoch: int) -> Iterator[int]:
        first_rows = np.cumsum(self._sizes) - self._sizes
        for chunk in np.random.default_rng([seed, epoch]).permutation(len(self._sizes)):
            size = int(self._sizes[chunk])
            if place < size:
                rows = first_rows[chunk] + np.random.default_rng([seed, epoch, 1 + chunk]).permutation(size)
                yield from map(int, rows[place:])
            place = max(0, place - size)
