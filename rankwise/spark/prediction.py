"""Running a trained module over a DataFrame's rows."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import torch
from pyspark import TaskContext
from pyspark.sql import types
from pyspark.sql.pandas.types import to_arrow_type
from torch import Tensor

from rankwise.errors import ConfigurationError
from rankwise.lightning.internals.stock_types import LightningModule
from rankwise.spark import gpus
from rankwise.spark.arrays import to_arrays
from rankwise.spark.loading import Batch, float_dtype, to_batch
from rankwise.spark.training import overrides

Output = Tensor | Mapping[str, Tensor]


def predict(module: LightningModule, batch: Batch, index: int) -> Output:
    """One tensor, or a dict of them, with a row for each of the batch's."""
    rows = len(next(iter(batch.values())))
    with torch.no_grad():
        output = _call(module, batch, index)
    for tensor in output.values() if isinstance(output, Mapping) else [output]:
        if not isinstance(tensor, Tensor) or (tensor.shape[:1] or (1,)) != (rows,):
            found = f"the shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
            raise ConfigurationError(
                f"For a batch of {rows} rows, {type(module).__name__} predicted {found}. Give it a predict_step that "
                "returns a tensor, or a dict of tensors, with a row for each of the batch's."
            )
    return output  # type: ignore[return-value]


def _call(module: LightningModule, batch: Batch, index: int) -> object:
    if overrides(module, "predict_step"):
        return module.predict_step(*(batch, index)[: len(inspect.signature(module.predict_step).parameters)])
    if not overrides(module, "forward"):
        raise ConfigurationError(
            f"{type(module).__name__} has neither predict_step nor forward, so it cannot predict. Add one of them."
        )
    parameters = inspect.signature(module.forward).parameters
    if batch.keys() <= parameters.keys():
        return module(**batch)
    if list(parameters)[:1] == ["batch"] or len(batch) > len(parameters) == 1:
        return module(batch)
    return module(*batch.values())


def type_of(output: Output) -> types.DataType:
    """Doubles, because Spark's evaluators take nothing else. One number a row is no array."""
    if isinstance(output, Mapping):
        return types.StructType([types.StructField(name, type_of(tensor)) for name, tensor in output.items()])
    kind = types.DoubleType()
    for _ in () if output.shape[1:] == (1,) else output.shape[1:]:
        kind = types.ArrayType(kind)
    return kind


def _to_arrow(output: Output, kind: pa.DataType) -> pa.Array:
    if isinstance(output, Mapping):
        return pa.StructArray.from_arrays([_to_arrow(output[each.name], each.type) for each in kind], fields=list(kind))
    values = pa.array(output.cpu().double().reshape(-1).numpy())
    for size in reversed(output.shape[1:]) if pa.types.is_nested(kind) else ():
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values.cast(kind)


def append_predictions(
    module: LightningModule,
    features: Sequence[str],
    batch_size: int,
    kind: types.DataType,
    batches: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """A task. The last columns of each batch are the features, and the prediction takes their place."""
    device, floats, arrow_type, index = _device(), float_dtype(module), to_arrow_type(kind), 0
    module.to(device).eval()
    for whole in batches:
        kept, predictions = whole.columns[: -len(features)], []
        for first in range(0, whole.num_rows, batch_size):
            rows = whole.slice(first, batch_size)
            batch = to_batch(to_arrays(features, rows.columns[len(kept) :]), floats)
            output = predict(module, {name: tensor.to(device) for name, tensor in batch.items()}, index)
            predictions.append(_to_arrow(output, arrow_type))
            index += 1
        if predictions:
            names = [*whole.schema.names[: len(kept)], "prediction"]
            yield pa.record_batch([*kept, pa.concat_arrays(predictions)], names=names)


def _device() -> torch.device:
    assigned = TaskContext.get().resources().get("gpu")
    if assigned is None:
        return torch.device("cpu")
    # By index, and not by hiding the others: Spark reuses this process for tasks that have another GPU.
    visible = gpus.executors_gpus()
    name = gpus.visible_name(assigned.addresses[0], visible)
    os.environ.pop(gpus.VARIABLE, None)
    os.environ.update({} if visible is None else {gpus.VARIABLE: ",".join(visible)})
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    index = int(name) if visible is None else visible.index(name)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
