"""Rows in the store: files of small Arrow chunks, each of which can be read by itself."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[np.generic]]
Shapes = dict[str, tuple[int, ...]]


def locate(folder: str, *names: str) -> tuple[AbstractFileSystem, str]:
    """A file system and a path on it. fsspec alone would take "::" in a local name for a chain of URLs."""
    system, path = url_to_fs(folder) if "://" in folder else (LocalFileSystem(), folder)
    return system, posixpath.join(path, *names)


class Chunk(NamedTuple):
    file: str
    start: int
    end: int
    """Offsets in the file, in bytes."""
    rows: int


def encode(arrays: Arrays) -> pa.Buffer:
    columns = {
        name: pa.FixedSizeListArray.from_arrays(array.reshape(-1), math.prod(array.shape[1:]))
        for name, array in arrays.items()
    }
    batch, sink = pa.record_batch(columns), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as stream:
        stream.write_batch(batch)
    return sink.getvalue()


@dataclass(frozen=True, kw_only=True)
class Table:
    """Where the rows of one split are. It holds none of them."""

    folder: str
    shapes: Shapes
    """The shape of one row, by column."""
    chunks: list[Chunk]

    def read(self, index: int) -> Arrays:
        chunk = self.chunks[index]
        system, path = locate(self.folder, chunk.file)
        encoded = system.cat_file(path, start=chunk.start, end=chunk.end)
        batch = pa.ipc.open_stream(encoded, options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch()
        return {
            name: batch.column(name).flatten().to_numpy(zero_copy_only=False).reshape(chunk.rows, *shape)
            for name, shape in self.shapes.items()
        }
