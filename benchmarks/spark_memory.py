"""Peak memory of the Estimator's processes for a table, and for one of ten times its size.

    scripts/test-spark --run python -m benchmarks.spark_memory [--rows 50000] [--width 128]

The small table goes first: the driver and Spark's workers serve both, and a process's peak never falls.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import lightning
import psutil
import torch
from pyspark.sql import SparkSession
from pyspark.sql import functions as sql

from rankwise.spark import Estimator


def peak_mib(pid: int) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def is_python_worker(process: psutil.Process) -> bool:
    try:
        return "pyspark.daemon" in process.cmdline()
    except psutil.NoSuchProcess:  # it has just ended
        return False


class Linear(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(width, 1)

    def on_train_epoch_start(self) -> None:
        self.start = time.perf_counter()

    def training_step(self, batch):
        return self.layer(batch["features"]).square().mean()

    def on_train_epoch_end(self) -> None:
        self.log("rank", peak_mib(os.getpid()), sync_dist=True, reduce_fx="max")
        self.log("seconds", time.perf_counter() - self.start, sync_dist=True, reduce_fx="max")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def measure(spark: SparkSession, rows: int, width: int) -> str:
    features = sql.array(*(sql.rand(seed).cast("float") for seed in range(width)))
    frame = spark.range(rows, numPartitions=2).select(features.alias("features"))
    flags = {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    with tempfile.TemporaryDirectory() as store:
        estimator = Estimator(
            model=Linear(width),
            feature_cols=["features"],
            batch_size=512,
            num_workers=2,
            store=store,
            trainer_args=flags,
        )
        [epoch] = estimator.fit(frame).history
    children = psutil.Process().children(recursive=True)
    writers = [each for each in children if is_python_worker(each)]
    peaks = [epoch["rank"], max(peak_mib(each.pid) for each in writers), peak_mib(os.getpid())]
    cells = [f"{number:,.0f}" for number in (rows, rows * width * 4 / 2**20, *peaks, rows / epoch["seconds"])]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--width", type=int, default=128)
    args = parser.parse_args()
    os.environ["PYSPARK_PYTHON"] = sys.executable
    settings = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
    with SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as session:
        lines = [measure(session, rows, args.width) for rows in (args.rows, 10 * args.rows)]
    print("| rows | table, MiB | a rank, MiB | a task that writes, MiB | the driver's Python, MiB | rows a second |")
    print("|---|---|---|---|---|---|", *lines, sep="\n")
