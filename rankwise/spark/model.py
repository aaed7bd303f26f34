"""What the Estimator's ``fit`` returns."""

from __future__ import annotations

from functools import partial

from pyspark import ml
from pyspark.ml.param import Param, Params
from pyspark.sql import DataFrame, types

from rankwise.errors import ConfigurationError
from rankwise.lightning.internals.stock_types import LightningModule
from rankwise.spark.columns import as_numbers, column_named, field_named
from rankwise.spark.loading import Batch
from rankwise.spark.persistence import Stage
from rankwise.spark.prediction import append_predictions, predict, type_of
from rankwise.spark.settings import whole_number
from rankwise.spark.training import History


class Model(ml.Model, Stage):  # type: ignore[misc]
    """A trained module as a ``pyspark.ml`` model, whose ``transform`` adds a column of predictions."""

    prediction_col = Param(Params._dummy(), "prediction_col", "the column that transform adds")
    batch_size = Param(Params._dummy(), "batch_size", "the most rows that the module predicts at once")

    history: History
    """For each epoch: ``epoch``, ``step``, and the latest value of every logged metric."""
    run_folder: str
    """The folder in the store that holds this fit's logs and checkpoints."""
    _module: LightningModule
    _example: Batch
    """The features of two training rows. Spark must be told the type of the predictions before it makes any."""
    saved_attributes = ("history", "run_folder", "_module", "_example")

    @classmethod
    def of(cls, module: LightningModule, example: Batch, history: History, run_folder: str) -> Model:
        model = cls()
        model._module, model._example, model.history, model.run_folder = module.eval(), example, history, run_folder
        return model

    def get_module(self) -> LightningModule:
        """The trained module, on the CPU and in evaluation mode."""
        return self._module

    def _transform(self, frame: DataFrame) -> DataFrame:
        name = self.getOrDefault("prediction_col")
        if name.lower() in map(str.lower, frame.columns):
            raise ConfigurationError(
                f"The DataFrame has a column {name!r} already. Drop it, or choose another prediction_col."
            )
        fields = [field_named(frame, feature, "feature_cols") for feature in self._example]
        rows = frame.select("*", *(as_numbers(field, column_named(field.name)) for field in fields))
        rows = rows.toDF(*(f"c{place}" for place in range(len(rows.columns))))  # mapInArrow trips over dots in names
        kind = type_of(predict(self._module.eval(), dict(self._example), 0))
        schema = types.StructType([*rows.schema.fields[: -len(fields)], types.StructField("prediction", kind)])
        batch_size = whole_number("batch_size", self.getOrDefault("batch_size"), minimum=1)
        task = partial(append_predictions, self._module, list(self._example), batch_size, kind)
        return rows.mapInArrow(task, schema).toDF(*frame.columns, name)
