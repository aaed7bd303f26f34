"""Spark's local mode, in which the driver is the only executor, with the example and the docs."""

import re
import runpy
import sys

import pytest
import pytorch_lightning
import torch

import rankwise
from rankwise.spark import Estimator, Model
from tests.processes import ROOT
from tests.spark import problem, sessions

pytestmark = [pytest.mark.spark, pytest.mark.optional]


@pytest.fixture
def spark(on_loopback):
    return sessions.start("local[2]")


class Manual(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.automatic_optimization = problem.make_network(), False

    def forward(self, batch):
        return self.network(batch["x"]).squeeze()

    def training_step(self, batch):
        assert batch["x"].dtype == torch.float64
        self.optimizers().zero_grad()
        self.manual_backward(problem.loss_of(self.network, batch))
        self.optimizers().step()

    def validation_step(self, batch):
        self.log("other", 1.0, sync_dist=True)

    def configure_optimizers(self):
        return problem.make_optimizer(self.network)


def test_manual_optimization_in_doubles_from_the_other_namespace_and_without_a_val_loss(spark, capsys, tmp_path):
    frame, data = problem.frame(spark, 22).selectExpr("*", "id >= 17 as held_out"), problem.columns(22)
    estimator = Estimator(
        model=Manual(),
        feature_cols=["x"],
        label_cols=["y"],
        validation="held_out",
        batch_size=4,
        num_workers=2,
        store="store",
        shuffle=False,
        prediction_col="guess",
        trainer_args={"max_epochs": 2, "precision": "64-true"},
    )
    estimator.fit(frame).save(tmp_path / "model")
    model = Model.load(tmp_path / "model")

    assert "logs no 'val_loss'" in capsys.readouterr().err
    expected = problem.alone(data, problem.in_order(range(17), 8, 2)).double()
    problem.assert_same_weights(model.get_module().network, expected)
    guesses = [row.guess for row in model.transform(frame).collect()]
    assert guesses == pytest.approx(expected(data["x"].double()).squeeze().tolist(), abs=1e-5)
    with pytest.raises(rankwise.ConfigurationError, match="has a column 'guess' already"):
        model.transform(model.transform(frame))


def test_too_few_cores_are_refused(spark):
    with pytest.raises(rankwise.ConfigurationError, match=r"3 ranks need a task slot each, .*local\[2\]\) has 2\."):
        rankwise.connect(launcher="spark", devices=3).launch(print)


def test_the_example_learns(spark, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["spark_estimator.py"])
    runpy.run_path(str(ROOT / "examples/spark_estimator.py"), run_name="__main__")

    assert float(re.search(r"accuracy on new rows: (\S+)", capsys.readouterr().out)[1]) > 0.9


def test_the_snippets_in_the_docs_run_one_after_the_other(spark):
    """They are marked `py`, because the test of the `python` blocks has no Spark."""
    names = {"__name__": "__main__"}
    for snippet in re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/spark.md").read_text(), re.DOTALL | re.MULTILINE):
        exec(snippet, names)

    assert names["model"].history[-1]["val_loss"] < 0.01
    assert names["trainer"].global_step == 8 and names["ranks"] == 2


def test_without_a_session_the_launcher_asks_for_one(on_loopback):
    sessions.stop()
    with pytest.raises(rankwise.ConfigurationError, match="this process has none"):
        rankwise.connect(launcher="spark", devices=2)
