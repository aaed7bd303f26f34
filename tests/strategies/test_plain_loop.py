"""Mistakes in a plain loop get an error that says what to write instead."""

import pytest
import torch
from torch import nn

import rankwise


def linear():
    return nn.Linear(2, 2)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def step_a_replaced_model(strategy):
    model, optimizer = strategy.setup(linear, sgd)
    strategy.setup(lambda: model.module, sgd)
    strategy.step(optimizer)


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (lambda strategy: strategy.setup(linear(), sgd), "make_model is a finished Linear"),
        (lambda strategy: strategy.setup(linear, sgd(linear())), "make_optimizer is a finished SGD"),
        (lambda strategy: strategy.setup(lambda: None), "Return a torch.nn.Module"),
        (
            lambda strategy: strategy.setup(linear, lambda model: (sgd(model), "scheduler")),
            "build schedulers afterwards",
        ),
        (lambda strategy: strategy.backward(torch.ones(())), "no model in training"),
        (lambda strategy: strategy.step(strategy.setup(linear, sgd)[1], clip_norm=0), "clip_norm=0"),
        (step_a_replaced_model, "released .* when a later one shares its layers"),
    ],
)
def test_a_mistake_is_explained(loop, message):
    with pytest.raises(rankwise.ConfigurationError, match=message):
        rankwise.connect(accelerator="cpu").launch(loop)


def test_setup_outside_a_launch_is_refused():
    with pytest.raises(rankwise.ConfigurationError, match="outside a launch"):
        rankwise.connect(accelerator="cpu", devices=2).setup(linear, sgd)


def test_the_plan_is_printed_once(caplog):
    strategy = rankwise.connect(accelerator="cpu")
    for _ in range(2):
        strategy.launch(lambda strategy: None)

    assert caplog.text.count("rankwise: 1 rank on 1 node") == 1


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.temperature = 1.0

    def embed(self, rows):
        return self.layer(rows) / self.temperature


def test_the_model_handle_stands_for_the_module():
    def loop(strategy):
        model, _ = strategy.setup(Named)
        model.temperature = 2.0
        model.eval()
        return model, model.embed(torch.ones(2)).dtype

    model, dtype = rankwise.connect(accelerator="cpu", precision="bf16-mixed").launch(loop)

    assert (dtype, model.module.temperature, model.module.training) == (torch.bfloat16, 2.0, False)
    assert list(model.state_dict()) == list(dict(model.named_parameters())) == ["layer.weight", "layer.bias"]
    assert list(dict(model.named_modules())) == ["", "layer"]
