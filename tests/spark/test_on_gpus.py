"""Executors to which Spark has given GPUs. The devices are the stand-in's, and the driver has none."""

import json
import os

import pytest
import torch

import rankwise
from rankwise.spark import Estimator
from tests.processes import ROOT
from tests.spark import problem, sessions
from tests.stand_in.library import built

pytestmark = [pytest.mark.spark, pytest.mark.optional]


@pytest.fixture(scope="module")
def spark(on_loopback, tmp_path_factory):
    """One executor with the GPUs 2, 5 and 99, which Spark hands out in that order. The last does not exist."""
    built()
    discovery = tmp_path_factory.mktemp("gpus") / "discover"
    discovery.write_text(f"#!/bin/sh\necho '{json.dumps({'name': 'gpu', 'addresses': ['5', '2', '99']})}'\n")
    discovery.chmod(0o755)
    settings = {
        "spark.worker.resource.gpu.amount": "3",
        "spark.worker.resource.gpu.discoveryScript": str(discovery),
        "spark.executor.resource.gpu.amount": "3",
        "spark.task.resource.gpu.amount": "1",
        "spark.executorEnv.PYTHONPATH": os.pathsep.join([str(ROOT / "tests/stand_in/site"), os.environ["PYTHONPATH"]]),
    }
    return sessions.start("local-cluster[1,3,1024]", settings)


class OnCards(problem.Regression):
    def on_train_end(self):
        self.print("cards:", sorted(self.trainer.strategy.core.gather_objects(card_of(self.device))))

    def predict_step(self, batch):
        return {"value": self(batch["x"]), "card": torch.full((len(batch["x"]),), card_of(batch["x"].device))}


def card_of(device):
    """The GPU's number on its machine, whichever are visible."""
    if device.type != "cuda":
        return -1
    from tests.stand_in.cuda import CARDS

    return CARDS.index(torch.cuda.get_device_properties(device).uuid)


def test_training_and_prediction_use_the_gpus_that_spark_assigned(spark, capsys):
    frame, data = problem.frame(spark, 16).coalesce(1), problem.columns(16)
    estimator = Estimator(
        model=OnCards(),
        feature_cols=["x"],
        label_cols=["y"],
        batch_size=4,
        num_workers=2,
        store="store",
        shuffle=False,
        trainer_args=problem.QUIET | {"max_epochs": 2},
    )
    model = estimator.fit(frame)

    expected = problem.alone(data, problem.in_order(range(16), 8, 2))
    assert "cards: [2, 5]" in capsys.readouterr().out
    problem.assert_same_weights(model.get_module().network, expected)
    predictions = [row.prediction for row in model.transform(frame).collect()]
    assert [each.value for each in predictions] == pytest.approx(expected(data["x"]).squeeze(1).tolist(), abs=1e-5)
    assert {each.card for each in predictions} == {2}


def test_a_rank_without_a_working_gpu_is_refused(spark):
    with pytest.raises(rankwise.ConfigurationError, match=r"the GPU '99' .* all ranks must have the same device type"):
        rankwise.connect(launcher="spark").launch(print)
