"""A table as an ordinary map-style loader, which rankwise splits and resumes like any other."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from rankwise.spark.order import CURSORS, ChunkOrder
from rankwise.spark.table import Arrays, Table

Batch = dict[str, Tensor]
_CACHED_CHUNKS = CURSORS + 4  # a cursor that has moved on must not push out the chunk of another


def float_dtype(module: nn.Module) -> torch.dtype:
    """Spark's numbers are mostly doubles, whatever the model computes in."""
    return next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.get_default_dtype())


def to_batch(arrays: Arrays, floats: torch.dtype) -> Batch:
    dtypes = {"f": floats, "i": torch.int64, "b": torch.bool}
    return {name: torch.tensor(array, dtype=dtypes[array.dtype.kind], device="cpu") for name, array in arrays.items()}


class Rows(Dataset[Batch]):
    """Reads the chunks that it is asked for, and keeps the last few."""

    def __init__(self, table: Table, floats: torch.dtype) -> None:
        self._table = table
        self._floats = floats
        self._bounds = np.cumsum([0, *(chunk.rows for chunk in table.chunks)])
        self._cache: OrderedDict[int, Arrays] = OrderedDict()

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, row: int) -> Batch:
        return {name: values[0] for name, values in self.__getitems__([row]).items()}

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        """A whole batch, already collated."""
        rows = np.asarray(indices)
        chunks = np.searchsorted(self._bounds, rows, side="right") - 1
        pieces = []
        for run in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(chunks)) + 1):
            chunk = int(chunks[run[0]])
            pieces.append({name: array[rows[run] - self._bounds[chunk]] for name, array in self._read(chunk).items()})
        return to_batch({name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}, self._floats)

    def _read(self, chunk: int) -> Arrays:
        self._cache[chunk] = self._cache.pop(chunk) if chunk in self._cache else self._table.read(chunk)
        if len(self._cache) > _CACHED_CHUNKS:
            self._cache.popitem(last=False)
        return self._cache[chunk]


def make_loader(
    table: Table, floats: torch.dtype, *, batch_size: int, rows_per_step: int, seed: int | None, workers: int, pin: bool
) -> DataLoader[Batch]:
    order = ChunkOrder([chunk.rows for chunk in table.chunks], rows_per_step=rows_per_step, seed=seed)
    rows = Rows(table, floats)
    return DataLoader(rows, batch_size, sampler=order, collate_fn=dict, num_workers=workers, pin_memory=pin)
