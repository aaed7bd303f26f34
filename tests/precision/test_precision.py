import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import rankwise
from tests.tasks import ROWS, network


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def connect(precision, devices=2):
    return rankwise.connect(strategy="ddp_spawn", accelerator="cpu", devices=devices, precision=precision, timeout=60)


def train(strategy, module):
    model, optimizer = strategy.setup(lambda: module, sgd)
    for batch in strategy.shard(DataLoader(ROWS, 3)):
        output = model(batch)
        strategy.backward(output.double().square().mean())
        strategy.step(optimizer, clip_norm=0.2)
    return output.dtype, model


@pytest.mark.parametrize(
    ("precision", "weights", "compute", "tolerance"),
    [
        ("32-true", torch.float32, torch.float32, 1e-6),
        ("64-true", torch.float64, torch.float64, 1e-12),
        ("16-mixed", torch.float32, torch.float16, 2e-4),
        ("bf16-mixed", torch.float32, torch.bfloat16, 1e-3),
        ("16-true", torch.float16, torch.float16, 1e-3),
        ("bf16-true", torch.bfloat16, torch.bfloat16, 8e-3),
    ],
)
def test_dtypes_are_as_named_and_training_follows_float64(precision, weights, compute, tolerance):
    expected = network().double()
    optimizer = sgd(expected)
    for batch in DataLoader(ROWS.double(), 6):
        expected(batch).square().mean().backward()
        nn.utils.clip_grad_norm_(expected.parameters(), 0.2)
        optimizer.step()
        optimizer.zero_grad()

    output_dtype, model = connect(precision).launch(train, network())

    assert (output_dtype, {parameter.dtype for parameter in model.parameters()}) == (compute, {weights})
    torch.testing.assert_close(model.double().state_dict(), expected.state_dict(), atol=tolerance, rtol=0)


def overflow_on_rank_one(strategy):
    model, optimizer = strategy.setup(network, sgd)
    history = []
    for factor in (1e6 if strategy.rank == 1 else 1.0, 1.0):
        before = copy.deepcopy(model.state_dict())
        strategy.backward(model(ROWS).float().square().mean() * factor)
        strategy.step(optimizer)
        moved = any(not torch.equal(before[name], value) for name, value in model.state_dict().items())
        history.append((moved, strategy.scaler.state_dict()["scale"]))
    return strategy.gather_objects(history)


def test_an_overflow_on_one_rank_skips_the_step_and_lowers_the_scale_on_all():
    assert connect("16-mixed").launch(overflow_on_rank_one) == [[(False, 32768.0), (True, 32768.0)]] * 2


def step_two_optimizers(strategy):
    model, optimizers = strategy.setup(network, lambda model: [sgd(model[0]), sgd(model[2])])
    for _ in range(3):
        strategy.backward(model(ROWS).float().square().mean())
        for optimizer in optimizers:
            strategy.step(optimizer)
    return model.state_dict()


def test_the_scale_holds_still_between_two_optimizers_steps():
    options = {"init_scale": 8.0, "growth_interval": 1}
    growing = rankwise.Precision("16-mixed", autocast=torch.float16, scale_loss=True, scaler_options=options)

    scaled, exact = (
        rankwise.connect(accelerator="cpu", precision=each).launch(step_two_optimizers) for each in (growing, 32)
    )

    torch.testing.assert_close(scaled, exact, atol=2e-4, rtol=0)


def test_lbfgs_with_loss_scaling_is_refused():
    with pytest.raises(rankwise.ConfigurationError, match="LBFGS"):
        rankwise.connect(accelerator="cpu", precision=16).launch(
            lambda strategy: strategy.setup(network, lambda model: torch.optim.LBFGS(model.parameters()))
        )


def test_steps_without_gradients_leave_loss_scaling_working():
    def loop(strategy, has_gradients):
        torch.manual_seed(0)
        model, optimizer = strategy.setup(lambda: nn.Linear(2, 1), lambda own: torch.optim.SGD(own.parameters(), 0.1))
        for run_backward in has_gradients:
            if run_backward:
                strategy.backward(model(torch.ones(2)).float().sum() / 8)
            strategy.step(optimizer)
        return model.state_dict()

    def train(*has_gradients):
        return rankwise.connect(accelerator="cpu", precision="16-mixed").launch(loop, has_gradients)

    torch.testing.assert_close(train(False, True, False, False, True), train(True, True), atol=0, rtol=0)
    assert train(True, True)["bias"] != train()["bias"]


def test_making_a_cuda_loss_scaler_does_not_start_the_driver(monkeypatch):
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: pytest.fail("asked the driver"), raising=False)

    scaler = rankwise.Precision("16-mixed", scale_loss=True).make_scaler(torch.device("cuda", 0))

    assert scaler.scaler.is_enabled()
