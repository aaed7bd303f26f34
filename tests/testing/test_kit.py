"""The kit must fail strategies that are wrong, in the checks that concern their fault."""

import pytest

import rankwise
from rankwise.checkpoints.state import TrainingState
from rankwise.testing import ConformanceError, check_strategy


class Defaults(rankwise.Strategy):
    pass


class NoSync(rankwise.Strategy):
    def reduce_gradients(self, parameters):
        pass


class SumForMean(rankwise.Strategy):
    def reduce_gradients(self, parameters):
        for parameter in parameters:
            if parameter.grad is not None:
                self.collective.reduce_(parameter.grad, "sum")


class NoClipping(rankwise.Strategy):
    def clip_gradients(self, optimizer, *, norm, value):
        pass


class NoBroadcast(rankwise.Strategy):
    def wrap(self, module):
        return module


class ForgetfulState(TrainingState):
    def load_optimizer_state(self, optimizer, saved):
        super().load_optimizer_state(optimizer, {**saved, "state": {}})


class LosesOptimizerState(rankwise.Strategy):
    def prepare(self, module, make_optimizers):
        super().prepare(module, make_optimizers)
        self.state = ForgetfulState(module, self.optimizers)


def test_the_default_methods_pass_and_a_table_is_printed(capsys):
    report = check_strategy(Defaults(), devices=3, accelerator="cpu")

    assert {result.status for result in report.results} == {"passed"}
    assert {result.check: result.status for result in report.kinds if result.status != "passed"} == {
        "statistics in buffers": "warned"
    }
    assert "checkpoint round trip  trainer  passed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("broken", "fails", "loops", "passes"),
    [
        (NoSync, "same weights", {"plain", "trainer"}, "collectives"),
        (SumForMean, "same weights", {"plain", "trainer"}, "collectives"),
        (NoBroadcast, "same weights", {"plain"}, "collectives"),
        (NoClipping, "clipping by norm", {"plain", "trainer"}, "same weights"),
        (NoClipping, "clipping by value", {"plain", "trainer"}, "collectives"),
        (LosesOptimizerState, "checkpoint round trip", {"plain", "trainer"}, "same weights"),
    ],
)
def test_a_broken_strategy_fails(broken, fails, loops, passes):
    with pytest.raises(ConformanceError) as failure:
        check_strategy(broken(), accelerator="cpu", only=[fails, passes])

    failures = failure.value.report.failures
    assert {(result.check, result.loop) for result in failures} == {(fails, loop) for loop in loops}
    assert all(result.detail.startswith("largest difference") for result in failures)


def test_an_unknown_check_is_named_with_its_closest_match():
    with pytest.raises(rankwise.ConfigurationError, match="Did you mean 'accumulation'"):
        check_strategy("ddp", only=["acumulation"])
