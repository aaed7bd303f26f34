"""Forecasting in float64. It brings a ``CheckpointIO``, its batches are dataclasses, and it pickles its model."""

from pathlib import Path

import numpy as np
import torch
from darts import TimeSeries
from darts.models import TCNModel
from torchmetrics import MeanAbsoluteError

from tests.flags import SILENT
from tests.projects.runs import assert_as_one_process, assert_as_stock, each_strategy


def forecast(ranks, dropout=0.0):
    series = [TimeSeries.from_values(values) for values in np.random.default_rng(0).normal(size=(5, 17))]
    Path("darts").mkdir(exist_ok=True)  # or the ranks race to make it
    model = TCNModel(
        input_chunk_length=8,
        output_chunk_length=2,
        dropout=dropout,
        optimizer_cls=torch.optim.SGD,
        optimizer_kwargs={"lr": 0.1},
        torch_metrics=MeanAbsoluteError(),
        batch_size=8 // ranks.count,
        n_epochs=2,
        random_state=0,
        model_name=f"model-{ranks.index}",  # it refuses a folder that another rank has made
        work_dir="darts",
        save_checkpoints=True,
        pl_trainer_kwargs=dict(SILENT),
    )
    model.fit(series[:4], val_series=series[4][:-1])
    metrics = dict(model.trainer.callback_metrics)
    ranks.wait()
    reloaded = TCNModel.load_from_checkpoint("model-0", work_dir="darts", best=True)
    return {
        "weights": reloaded.model.state_dict(),
        "validation": [metrics["val_loss"], metrics["val_MeanAbsoluteError"]],
        "predictions": [each.values() for each in reloaded.predict(3, series, batch_size=2)],
    }


def forecast_with_dropout(ranks):
    return forecast(ranks, dropout=0.2)


def test_one_device():
    assert_as_stock(forecast_with_dropout)


@each_strategy
def test_two_ranks(strategy):
    assert_as_one_process(forecast, strategy)
