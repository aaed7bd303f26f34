"""Copying a DataFrame to the store. The executors write the rows, and the driver learns only where they are."""

from __future__ import annotations

import pickle
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame, functions

from rankwise.errors import ConfigurationError
from rankwise.spark.arrays import to_arrays, unequal_shapes
from rankwise.spark.table import Arrays, Chunk, Shapes, Table, encode, locate

TRAINING, VALIDATION = "training", "validation"
_CHUNK_BYTES = 1 << 20
_MARKER = "created-by-driver"


@dataclass
class _Written:
    shapes: Shapes = field(default_factory=dict)
    chunks: dict[str, list[Chunk]] = field(default_factory=lambda: {TRAINING: [], VALIDATION: []})

    def note_shapes(self, shapes: Shapes) -> None:
        for name, shape in shapes.items():
            if self.shapes.setdefault(name, shape) != shape:
                raise unequal_shapes(name, self.shapes[name], shape)


def write_tables(
    frame: DataFrame,
    columns: Mapping[str, Column],
    held_out: tuple[str, Column],
    folder: str,
    *,
    shuffle_seed: int | None,
    keep_doubles: bool,
) -> dict[str, Table]:
    """The table of each split. ``held_out`` is the name and the value of a column that is true for validation rows."""
    system, marker = locate(folder, _MARKER)
    system.makedirs(locate(folder)[1], exist_ok=True)
    system.pipe_file(marker, b"")
    rows = frame.select(*(column.alias(f"c{place}") for place, column in enumerate([*columns.values(), held_out[1]])))
    if shuffle_seed is not None:
        # Epochs shuffle only chunks and the rows within them, which would mix a sorted table poorly.
        keyed = rows.withColumn("key", functions.rand(shuffle_seed))
        rows = keyed.repartition(max(1, rows.rdd.getNumPartitions()), "key").sortWithinPartitions("key").drop("key")
    task = partial(_task, folder, list(columns), held_out[0], keep_doubles)
    whole = _Written()
    for row in rows.mapInArrow(task, "outcome binary").collect():
        if isinstance(part := pickle.loads(row.outcome), ConfigurationError):
            raise part
        whole.note_shapes(part.shapes)
        for split, chunks in part.chunks.items():
            whole.chunks[split] += chunks
    return {split: Table(folder=folder, shapes=whole.shapes, chunks=chunks) for split, chunks in whole.chunks.items()}


def _task(
    folder: str, names: list[str], flag_name: str, keep_doubles: bool, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    outcome: _Written | ConfigurationError
    try:
        outcome = _write_partition(folder, names, flag_name, keep_doubles, batches)
    except ConfigurationError as error:  # Spark would retry the task, and then bury the message in a Java trace
        outcome = error
    yield pa.record_batch({"outcome": [pickle.dumps(outcome)]})


def _write_partition(
    folder: str, names: list[str], flag_name: str, keep_doubles: bool, batches: Iterator[pa.RecordBatch]
) -> _Written:
    system, marker = locate(folder, _MARKER)
    system.invalidate_cache()
    if not system.exists(marker):
        raise ConfigurationError(
            f"The driver made the folder {folder}, but an executor does not see it. Pass a store that all machines "
            "share, such as a network file system or s3://bucket/folder."
        )
    # Spark may run a partition twice, even at once. Only the file of the attempt that it accepts is read.
    file = f"{TaskContext.get().partitionId():05}-{secrets.token_hex(4)}.arrows"
    written = _Written()
    with ExitStack() as opened:
        stream: IO[bytes] | None = None
        for batch in (batch for batch in batches if batch.num_rows):
            stream = stream or opened.enter_context(system.open(locate(folder, file)[1], "wb"))
            arrays = to_arrays(names, batch.columns[:-1])
            written.note_shapes({name: array.shape[1:] for name, array in arrays.items()})
            if not keep_doubles:
                arrays |= {name: array.astype(np.float32) for name, array in arrays.items() if array.dtype == float}
            held_out = to_arrays([flag_name], batch.columns[-1:])[flag_name].astype(bool)
            for split, chosen in ((TRAINING, ~held_out), (VALIDATION, held_out)):
                written.chunks[split] += _append(stream, file, {name: array[chosen] for name, array in arrays.items()})
    return written


def _append(stream: IO[bytes], file: str, arrays: Arrays) -> Iterator[Chunk]:
    rows, size = len(next(iter(arrays.values()))), sum(array.nbytes for array in arrays.values())
    step = max(1, rows * _CHUNK_BYTES // max(1, size))
    for first in range(0, rows, step):
        start = stream.tell()
        stream.write(encode({name: array[first : first + step] for name, array in arrays.items()}).to_pybytes())
        yield Chunk(file, start, stream.tell(), min(step, rows - first))
