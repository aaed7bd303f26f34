"""From Arrow's columns to arrays of numbers, with errors that name the column."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rankwise.errors import ConfigurationError

Array = NDArray[np.generic]


def to_arrays(names: Sequence[str], columns: Sequence[pa.Array]) -> dict[str, Array]:
    """For each column, which must have a row, an array whose first dimension is the row."""
    return {name: _to_array(name, values) for name, values in zip(names, columns, strict=True)}


def _to_array(name: str, values: pa.Array) -> Array:
    shape = [len(values)]
    while True:
        if values.null_count:
            raise ConfigurationError(
                f"The column {name!r} holds a null{' inside an array' if shape[1:] else ''}, which no tensor can. "
                "Fill the nulls in, or drop their rows."
            )
        if not pa.types.is_nested(values.type):
            break
        shortest, longest = pc.min_max(pc.list_value_length(values)).as_py().values()
        if shortest != longest:
            raise unequal_shapes(name, (*shape[1:], shortest), (*shape[1:], longest))
        if not longest:
            raise ConfigurationError(f"The column {name!r} holds empty arrays. Pad them, or drop their rows.")
        shape.append(longest)
        values = values.flatten()
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.float64())
    array: Array = values.to_numpy(zero_copy_only=False).reshape(shape)
    return array


def unequal_shapes(name: str, one: Sequence[int], other: Sequence[int]) -> ConfigurationError:
    return ConfigurationError(
        f"The column {name!r} has rows of the shapes {list(one)} and {list(other)}, which do not stack into a batch. "
        "Pad or cut all rows to one length."
    )
