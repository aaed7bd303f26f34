"""Forecasting. The module keeps a list of its validation steps' results, and adds it up over the ranks itself."""

import warnings

import numpy as np
import pandas as pd
import torch
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MSE
from neuralforecast.models import NHITS

from tests.flags import SILENT
from tests.projects.runs import assert_as_one_process, assert_as_stock, each_strategy, on_two_ranks

SERIES, DAYS = 9, 40


def forecast(ranks, **randomness):
    values = np.random.default_rng(0).normal(size=(SERIES, DAYS)) + np.sin(np.arange(DAYS)) * np.arange(SERIES)[:, None]
    rows = {
        "unique_id": np.repeat(np.arange(SERIES), DAYS),
        "ds": np.tile(np.arange(DAYS), SERIES),
        "y": values.ravel(),
    }
    model = NHITS(
        h=4,
        input_size=8,
        mlp_units=[[9, 9]] * 3,
        loss=MSE(),
        optimizer=torch.optim.SGD,
        learning_rate=0.02,
        max_steps=6,
        val_check_steps=2,
        early_stop_patience_steps=5,
        batch_size=4 // ranks.count,
        drop_last_loader=True,
        valid_batch_size=3,  # three batches, so that the second rank gets a filler
        **{"windows_batch_size": None} | randomness | SILENT,
    )
    forecaster = NeuralForecast([model], freq=1)
    forecaster.fit(pd.DataFrame(rows), val_size=8)
    forecaster.save("saved")
    ranks.wait()
    reloaded = NeuralForecast.load("saved")
    return {
        "weights": reloaded.models[0].state_dict(),
        "validation": forecaster.models[0].valid_trajectories[1:],  # the sanity check's two batches are each rank's
        "predictions": reloaded.predict()["NHITS"].to_numpy(copy=True),
    }


def forecast_with_sampled_windows(ranks):
    return forecast(ranks, windows_batch_size=16, dropout_prob_theta=0.1)


def warnings_of_forecast(ranks):
    with warnings.catch_warnings(record=True) as caught:
        forecast(ranks)
    return [str(each.message) for each in caught]


def test_one_device():
    assert_as_stock(forecast_with_sampled_windows)


@each_strategy
def test_two_ranks(strategy):
    assert_as_one_process(forecast, strategy, exact_lists=True)


def test_without_exact_lists_the_filler_is_warned_of():
    assert any("NHITS.validation_step_outputs" in text for text in on_two_ranks(warnings_of_forecast, "ddp")[1])
