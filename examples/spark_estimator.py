"""A Spark pipeline whose last stage is a neural network, trained on the executors under any strategy.

python examples/spark_estimator.py --strategy fsdp
spark-submit --master yarn examples/spark_estimator.py --workers 8 --store s3://bucket/runs
"""

import argparse

import lightning
import torch
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql
from torch import Tensor, nn

from rankwise.spark import Estimator


def spirals(spark: SparkSession, rows: int, seed: int) -> DataFrame:
    points = spark.range(rows, numPartitions=2).withColumns({"radius": sql.rand(seed), "noise": sql.randn(seed + 100)})
    angle = 2 * sql.pi() * (points.id % 3) / 3 + 4 * points.radius + 0.15 * points.noise
    return points.select(
        (points.radius * sql.cos(angle)).alias("x"),
        (points.radius * sql.sin(angle)).alias("y"),
        sql.concat(sql.lit("arm "), points.id % 3).alias("arm"),
    )


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3))

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.network(batch["point"]), batch["label"].long())

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def predict_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.network(batch["point"]).argmax(dim=1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--store", default="runs/spark", help="a folder that the driver and all executors share")
    args = parser.parse_args()

    spark = SparkSession.builder.appName("spirals").getOrCreate()
    torch.manual_seed(0)
    network = Estimator(
        model=Classifier(),
        feature_cols=["point"],
        label_cols=["label"],
        validation=0.1,
        num_workers=args.workers,
        store=args.store,
        trainer_args={
            "strategy": args.strategy,
            "max_epochs": args.epochs,
            "global_batch_size": 48,
            "max_restarts": 2,
            "enable_progress_bar": False,
        },
    )
    stages = [
        StringIndexer(inputCol="arm", outputCol="label"),
        VectorAssembler(inputCols=["x", "y"], outputCol="point"),
    ]
    pipeline = Pipeline(stages=[*stages, network]).fit(spirals(spark, 1500, seed=1))

    for metrics in pipeline.stages[-1].history:
        print(f"epoch {metrics['epoch']}: validation loss {metrics['val_loss']:.3f}")
    predictions = pipeline.transform(spirals(spark, 300, seed=7))
    print(f"accuracy on new rows: {MulticlassClassificationEvaluator(metricName='accuracy').evaluate(predictions):.3f}")
