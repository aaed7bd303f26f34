"""A ``pyspark.ml`` estimator that trains a LightningModule on Spark's executors."""

from __future__ import annotations

import copy
import os
import posixpath
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

import torch
from pyspark import ml
from pyspark.ml.param import Param, Params
from pyspark.sql import Column, DataFrame, functions, types

from rankwise.errors import ConfigurationError
from rankwise.lightning.bridge import Bridge
from rankwise.lightning.internals.stock_types import LightningModule
from rankwise.spark import slots, training
from rankwise.spark.columns import as_numbers, column_named, field_named
from rankwise.spark.loading import Rows, float_dtype, make_loader
from rankwise.spark.model import Model
from rankwise.spark.persistence import Stage
from rankwise.spark.settings import Settings
from rankwise.spark.table import Table, locate
from rankwise.spark.writing import TRAINING, VALIDATION, write_tables

_param = partial(Param, Params._dummy())


class Estimator(ml.Estimator, Stage):  # type: ignore[misc]
    """Trains a copy of ``model`` on a DataFrame. Each argument is a param, which a param grid can vary."""

    model = _param("model", "the LightningModule, whose steps get a dict of tensors by column name")
    feature_cols = _param("feature_cols", "the columns that training and prediction read")
    label_cols = _param("label_cols", "the columns that only training reads")
    validation = _param("validation", "the fraction of rows to hold out, or a boolean column that marks them")
    batch_size = _param("batch_size", "the rows in one worker's batch")
    num_workers = _param("num_workers", "the number of ranks, each of which takes one task slot")
    store = _param("store", "a path or fsspec URL, shared by all machines, for data, logs and checkpoints")
    trainer_args = _param("trainer_args", "the flags of rankwise.Trainer, strategy among them")
    shuffle = _param("shuffle", "whether each epoch has an order of its own, and not the DataFrame's")
    seed = _param("seed", "decides the order of the rows, and which of them a validation fraction holds out")
    loader_workers = _param("loader_workers", "the processes that read ahead for each rank")
    prediction_col = _param("prediction_col", "the column that the fitted model's transform adds")

    def __init__(
        self,
        *,
        model: LightningModule | None = None,
        feature_cols: Sequence[str] | None = None,
        label_cols: Sequence[str] | None = None,
        validation: float | str | None = None,
        batch_size: int = 32,
        num_workers: int = 1,
        store: str | os.PathLike[str] | None = None,
        trainer_args: Mapping[str, Any] | None = None,
        shuffle: bool = True,
        seed: int = 0,
        loader_workers: int = 0,
        prediction_col: str = "prediction",
    ) -> None:
        arguments = locals()
        super().__init__()
        self._set(**{param.name: arguments[param.name] for param in self.params})

    def _fit(self, frame: DataFrame) -> Model:
        given = {param.name: value for param, value in self.extractParamMap().items()}
        settings = Settings.parse(given)
        _check_module(given["model"], settings)
        columns, held_out = _columns(frame, settings), _held_out(frame, settings)
        # Copies, so that each fit of a CrossValidator starts from the same weights and from unused callbacks.
        module, flags = copy.deepcopy((given["model"], dict(settings.trainer_args)))
        folder = posixpath.join(settings.store, f"run-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}")
        trainer = training.make_trainer(
            module,
            flags,
            folder,
            workers=settings.num_workers,
            batch_size=settings.batch_size,
            validates=settings.validation is not None,
        )
        plan = cast(Bridge, trainer.strategy).plan
        slots.await_slots(slots.active_context(), plan)  # before the rows are written, which may take long
        floats = plan.parts.precision.dtype or float_dtype(module)
        seed = settings.seed if settings.shuffle else None
        loader = partial(
            make_loader,
            floats=floats,
            batch_size=settings.batch_size,
            rows_per_step=plan.options.global_batch_size or settings.batch_size * settings.num_workers,
            workers=settings.loader_workers,
            pin=plan.accelerator == "cuda",
        )
        with _removed_afterwards(posixpath.join(folder, "data")) as data:
            # Another seed than the validation fraction's, which would draw the same numbers.
            tables = write_tables(
                frame,
                columns,
                held_out,
                data,
                shuffle_seed=None if seed is None else seed + (1 << 32),
                keep_doubles=floats is torch.float64,
            )
            _check_not_empty(tables, settings)
            validation = loader(tables[VALIDATION], seed=None) if tables[VALIDATION].chunks else None
            trainer.fit(module, loader(tables[TRAINING], seed=seed), validation)
            example = Rows(tables[TRAINING], float_dtype(module)).__getitems__([0, 0])
        training.restore_best(trainer, module)
        module.cpu().trainer = None
        features = {name: example[name] for name in settings.feature_cols}
        model: Model = self._copyValues(Model.of(module, features, training.history_of(trainer), folder))
        return model


def _check_module(module: LightningModule, settings: Settings) -> None:
    if not training.overrides(module, "validation_step") and settings.validation is not None:
        raise ConfigurationError(
            f"validation={settings.validation!r} holds rows out, but {type(module).__name__} has no validation_step "
            "to read them. Add one that logs 'val_loss', or drop validation=."
        )


def _columns(frame: DataFrame, settings: Settings) -> dict[str, Column]:
    return {
        name: as_numbers(field_named(frame, name, argument), column_named(name))
        for argument, names in (("feature_cols", settings.feature_cols), ("label_cols", settings.label_cols))
        for name in names
    }


def _held_out(frame: DataFrame, settings: Settings) -> tuple[str, Column]:
    if not isinstance(name := settings.validation, str):
        return "validation", functions.rand(settings.seed) < (settings.validation or 0.0)
    if not isinstance(kind := field_named(frame, name, "validation").dataType, types.BooleanType):
        raise ConfigurationError(
            f"validation={name!r} names a column of the type {kind.simpleString()}. Cast it to boolean, with true "
            "for the rows to hold out."
        )
    return name, column_named(name)


def _check_not_empty(tables: Mapping[str, Table], settings: Settings) -> None:
    rows = sum(chunk.rows for table in tables.values() for chunk in table.chunks)
    if not rows:
        raise ConfigurationError("The DataFrame has no rows, so there is nothing to train on. Check its filters.")
    for split, table in tables.items():
        if not table.chunks and settings.validation is not None:
            raise ConfigurationError(
                f"validation={settings.validation!r} leaves none of the DataFrame's {rows} rows for {split}. "
                "Change it, so that both training and validation get some."
            )


@contextmanager
def _removed_afterwards(folder: str) -> Iterator[str]:
    try:
        yield folder
    finally:
        system, path = locate(folder)
        system.invalidate_cache()
        with suppress(OSError):  # a folder that could not be made, or that a dying task still writes to
            system.rm(path, recursive=True)
