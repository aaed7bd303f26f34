"""The Estimator and its model, on two real executors."""

import decimal
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import fsspec
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import functions as sql

from rankwise import CheckpointError, ConfigurationError
from rankwise.spark import Estimator, Model
from tests.spark import problem
from tests.spark.problem import QUIET, Regression, alone, assert_same_weights, in_order, read_notes

pytestmark = pytest.mark.spark


def estimator(trainer_args=(), **arguments):
    usual = {"model": Regression(), "feature_cols": ["x"], "label_cols": ["y", "id"], "store": "store"}
    flags = QUIET | {"max_epochs": 2} | dict(trainer_args)
    return Estimator(**usual | {"batch_size": 4, "num_workers": 2, "trainer_args": flags} | arguments)


@pytest.mark.parametrize(
    "flags",
    [
        {"strategy": "ddp"},
        {"strategy": "fsdp", "checkpoint_format": "sharded"},
        {"strategy": "deepspeed_stage_3"},
        pytest.param(
            {"strategy": "horovod"}, marks=pytest.mark.skipif(not find_spec("horovod"), reason="pass --horovod")
        ),
    ],
    ids=lambda flags: flags["strategy"],
)
def test_an_engine_matches_one_process_and_the_best_epoch_is_kept(spark, flags):
    data, rows = problem.columns(42), torch.arange(42)
    trained, held_out = rows[rows % 5 != 0], problem.take(data, rows % 5 == 0)  # the last step has one row
    networks = [alone(data, in_order(trained, 8, epochs)) for epochs in range(1, 5)]
    losses = [problem.loss_of(network, held_out).item() for network in networks]
    best = losses.index(min(losses))
    assert best < 3, losses

    frame = problem.frame(spark, 42).withColumn("held out", sql.col("id") % 5 == 0)
    model = estimator(flags | {"max_epochs": 4}, validation="held out", shuffle=False).fit(frame)

    assert_same_weights(model.get_module().network, networks[best])
    assert [epoch["val_loss"] for epoch in model.history] == pytest.approx(losses, abs=1e-5)
    assert [(epoch["epoch"], epoch["step"]) for epoch in model.history] == [(0, 5), (1, 10), (2, 15), (3, 20)]


def test_every_row_is_trained_on_once_an_epoch_whatever_the_number_of_workers(spark, tmp_path):
    frame, untrained = problem.frame(spark, 101), Regression(tmp_path)
    store = f"file://{tmp_path}/store"
    model = estimator(model=untrained, validation=0.25, store=store, loader_workers=1).fit(frame)

    steps, epochs = defaultdict(list), defaultdict(list)
    for note in read_notes(tmp_path):
        steps[note["step"]] += note["rows"]
        epochs[note["epoch"]] += note["rows"]
    assert sorted(epochs[0]) == sorted(set(epochs[1])) == sorted(epochs[1]) and epochs[0] != epochs[1]
    data = problem.columns(101)
    held_out = problem.take(data, sorted(set(range(101)) - set(epochs[0])))
    assert 12 < len(held_out["id"]) < 38
    last = problem.loss_of(alone(data, steps.values()), held_out).item()
    assert model.history[-1]["val_loss"] == pytest.approx(last, abs=1e-5)  # so no row is in neither part

    assert_same_weights(untrained.network, problem.make_network())
    kept = {Path(name).name for name in fsspec.filesystem("file").ls(model.run_folder)}
    assert kept == {"checkpoints", "lightning_logs"}
    single = estimator({"global_batch_size": 8}, validation=0.25, num_workers=1, batch_size=3).fit(frame)
    assert_same_weights(single.get_module().network, model.get_module().network)


@pytest.mark.optional
def test_a_pipeline_is_cross_validated_saved_and_loaded(spark, tmp_path):
    class Notebook(Regression):  # which no executor can import
        pass

    data = problem.columns(24)
    frame = problem.frame(spark, 24).select("id", "y", *(sql.col("x")[place].alias(f"x{place}") for place in range(3)))
    frame = frame.withColumn("fold", (sql.col("id") % 2).cast("int")).coalesce(1).cache()
    stage = estimator(model=Notebook(), shuffle=False)
    Pipeline(stages=[VectorAssembler(inputCols=["x0", "x1", "x2"], outputCol="x"), stage]).save(f"{tmp_path}/unfitted")
    pipeline = Pipeline.load(f"{tmp_path}/unfitted")
    grid = ParamGridBuilder().addGrid(pipeline.getStages()[1].batch_size, [12, 2]).build()
    evaluator = RegressionEvaluator(labelCol="y", metricName="mse")
    tuned = CrossValidator(estimator=pipeline, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2, foldCol="fold")
    fitted = tuned.fit(frame)

    def score(batch_size, fold):
        network = alone(data, in_order(range(1 - fold, 24, 2), 2 * batch_size, 2))
        return problem.loss_of(network, problem.take(data, slice(fold, None, 2))).item()

    assert fitted.avgMetrics == pytest.approx([(score(size, 0) + score(size, 1)) / 2 for size in (12, 2)], abs=1e-5)
    fitted.bestModel.write().overwrite().save(f"{tmp_path}/fitted")
    loaded, expected = PipelineModel.load(f"{tmp_path}/fitted"), alone(data, in_order(range(24), 4, 2))
    predicted = loaded.transform(frame)
    assert predicted.columns == [*frame.columns, "x", "prediction"]
    rows = predicted.orderBy("id").collect()
    assert [row.prediction for row in rows] == pytest.approx(expected(data["x"]).squeeze(1).tolist(), abs=1e-5)
    assert rows[5].x == Vectors.dense(data["x"][5].tolist())
    assert loaded.stages[1].history == fitted.bestModel.stages[1].history
    with pytest.raises(CheckpointError, match=r"holds a .*Estimator, not a Model"):
        Model.load(next((tmp_path / "unfitted/stages").glob("1_*")))


class Inspector(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        self.print({name: (str(tensor.dtype), tensor.tolist()) for name, tensor in batch.items()})
        return (self.weight - 1) ** 2

    def on_train_epoch_end(self):
        self.log("weight", self.weight)

    def predict_step(self, batch, batch_idx):
        return {"grid": 2 * batch["grid"], "sum": batch["sparse"].sum(1, keepdim=True) + batch["a.b`c"][:, None]}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.25)


def test_numbers_arrays_and_vectors_become_tensors(spark, capsys):
    row = {
        "a.b`c": 2**40,
        "flag": True,
        "money": decimal.Decimal("1.25"),
        "grid": [[1, 2], [3, 4]],
        "sparse": Vectors.sparse(3, {1: 0.5}),
    }
    frame = spark.createDataFrame(
        [(*row.values(), None)], spark.createDataFrame([tuple(row.values())], list(row)).schema.add("note", "string")
    )
    lowest = ModelCheckpoint("own", monitor="weight")
    flags = {"callbacks": [lowest]}
    model = estimator(flags, model=Inspector(), feature_cols=list(row), label_cols=None, num_workers=1).fit(frame)

    seen = {
        "a.b`c": ("torch.int64", [2**40]),
        "flag": ("torch.bool", [True]),
        "money": ("torch.float32", [1.25]),
        "grid": ("torch.int64", [[[1, 2], [3, 4]]]),
        "sparse": ("torch.float32", [[0.0, 0.5, 0.0]]),
    }
    assert str(seen) in capsys.readouterr().out
    assert [epoch["weight"] for epoch in model.history] == [0.5, 0.75]
    assert model.get_module().weight.item() == 0.5 and not lowest.best_model_path
    predicted = model.transform(frame).first()
    assert tuple(predicted)[:-1] == (*row.values(), None)
    assert predicted.prediction.asDict() == {"grid": [[2.0, 4.0], [6.0, 8.0]], "sum": 2.0**40}
    assert model.transform(frame.where("not flag")).collect() == []


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("if(id = 7, null, 1.0d)", "'bad' holds a null,"),
        ("array(1, if(id = 7, null, 2))", "'bad' holds a null inside an array"),
        ("array_repeat(1, if(id < 4, 2, 3))", r"'bad' has rows of the shapes \[2\] and \[3\]"),
        ("array_repeat(1, if(id = 7, 2, 3))", r"'bad' has rows of the shapes \[2\] and \[3\]"),
        ("array('a')", "'bad' has the type array<string>.*Encode it"),
        ("'a'", "'bad' has the type string"),
        ("current_date()", "'bad' has the type date"),
    ],
)
def test_a_column_that_makes_no_tensor_is_named(spark, value, message):
    frame = spark.range(8, numPartitions=2).withColumn("bad", sql.expr(value))
    with pytest.raises(ConfigurationError, match=message):
        estimator(feature_cols="bad", label_cols=["id"], shuffle=False).fit(frame)
    assert not list(Path().glob("store/*/data"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"feature_cols": ["idd"]}, "feature_cols names the column 'idd'.*Did you mean 'id'"),
        ({"feature_cols": []}, "feature_cols names no column"),
        ({"feature_cols": ["vector"]}, "'vector' holds a null"),
        ({"validation": "id"}, "validation='id' names a column of the type bigint"),
        ({"validation": "unknown"}, "'unknown' holds a null"),
        ({"validation": "always"}, "leaves none of the DataFrame's 2 rows for training"),
        ({"validation": 20}, "neither a fraction nor"),
        ({"validation": 0.5, "model": Inspector()}, "Inspector has no validation_step"),
        ({"model": Regression}, "an instance of a LightningModule"),
        ({"batch_size": 0}, "batch_size=0 is not a whole number"),
        ({"store": None}, "store=None is not a folder"),
        ({"store": "memory://only-the-drivers"}, "an executor does not see it"),
        ({"num_workers": 3}, r"3 ranks need a task slot each, and Spark \(.*\) has 2\."),
        ({"trainer_args": {"devices": 2}}, "devices=2, which the Estimator sets from num_workers="),
        ({"trainer_args": {"max_epoch": 2}}, "Did you mean 'max_epochs'"),
    ],
)
def test_bad_arguments_are_refused(spark, arguments, message):
    vector = sql.when(sql.col("id") > 0, array_to_vector(sql.array(sql.lit(1.0))))
    frame = spark.range(2, numPartitions=1).withColumns(
        {"always": sql.lit(True), "unknown": sql.lit(None).cast("boolean"), "vector": vector}
    )
    with pytest.raises(ConfigurationError, match=message):
        estimator(**{"feature_cols": ["id"], "label_cols": [], "shuffle": False} | arguments).fit(frame)


def test_an_empty_table_is_refused(spark):
    with pytest.raises(ConfigurationError, match="has no rows"):
        estimator(feature_cols=["id"], label_cols=[]).fit(spark.range(0))
