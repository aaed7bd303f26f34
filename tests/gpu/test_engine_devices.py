"""Whatever one process has on the device is there under the engines that place the parameters themselves."""

import copy
import re
from functools import partial

import pytest
import torch
from torch import nn
from torchmetrics import Metric

import rankwise
from tests.gpu.measuring import host_synchronisations

pytestmark = pytest.mark.gpu

DEEPSPEED = pytest.mark.engine("deepspeed")
SHARDING = [
    pytest.param("fsdp", marks=pytest.mark.short),
    "fsdp_cpu_offload",
    pytest.param("ddp_sharded", marks=pytest.mark.engine("fairscale")),
    *(pytest.param(f"deepspeed_stage_{name}", marks=DEEPSPEED) for name in ("1", "2", "2_offload", "3", "3_offload")),
]


def launch(name, function, *args, **options):
    return rankwise.connect(strategy=name, accelerator="cuda", devices=1, **options).launch(function, *args)


class FeatureSum(Metric):
    def __init__(self):
        super().__init__()
        self.features = nn.Linear(4, 4).requires_grad_(False)
        self.add_state("total", torch.zeros(4), "sum")

    def update(self, rows):
        self.total += self.features(rows).sum(0)

    def compute(self):
        return self.total


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.metric = nn.Linear(4, 4), FeatureSum()

    def forward(self, rows):
        self.metric.update(rows)
        return self.layer(rows).square().mean()


class Remembering(torch.optim.SGD):
    """Keeps its state in a list and in a dict, where most optimizers have bare tensors."""

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and closure()
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                state = self.state[parameter]
                state["recent"] = [parameter.grad.clone(), *state.get("recent", [])][:2]
                state.setdefault("sums", {"all": torch.zeros_like(parameter)})["all"] += parameter.grad
                parameter.sub_(0.1 * (state["recent"][-1] + state["sums"]["all"]))
        return loss


def resumed_loop(strategy):
    for run in range(2):
        model, optimizer = strategy.setup(Network, lambda model: Remembering(model.parameters()))
        if run:
            strategy.load("last.ckpt", model=model, optimizer=optimizer)
        for _ in range(2):
            strategy.backward(model(torch.ones(2, 4, device=strategy.device)))
            strategy.step(optimizer)
        strategy.save("last.ckpt", model=model, optimizer=optimizer)
    assert model.metric.total.device == strategy.device
    return {name: value.cpu() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("name", SHARDING)
def test_metric_states_and_nested_optimizer_state_are_on_the_device_after_a_resume(name):
    expected = Network()
    optimizer = Remembering(expected.parameters())
    for _ in range(4):
        expected(torch.ones(2, 4)).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(launch(name, resumed_loop), dict(expected.state_dict()))


def waits_in_a_step(strategy):
    model, optimizer = strategy.setup(Network, lambda model: torch.optim.AdamW(model.parameters()))
    rows, factor = torch.ones(2, 4, device=strategy.device), torch.full((), 0.5, device=strategy.device)
    for _ in range(3):
        with host_synchronisations() as places:
            strategy.backward(model(rows))
            strategy.gradients.scale(list(model.parameters()), factor)
            strategy.step(optimizer, clip_norm=0.1, clip_value=0.1)
    return places


@pytest.mark.parametrize("name", ["ddp", *(each for each in SHARDING if "offload" not in str(each))])
def test_scaling_and_clipping_make_the_host_wait_for_nothing(name):
    places = launch(name, waits_in_a_step)
    assert [
        place for place in places if not re.search(r"/(deepspeed/(runtime|accelerator)|fairscale/optim)/", place)
    ] == []  # theirs


def add_noise(layer):
    if isinstance(layer, nn.Linear):
        layer.bias.data += torch.rand(4)


def elaborate_model():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    model[0].weight.data = torch.eye(4)
    model[1].weight.data += 0.01 * torch.randn(4, 4)
    model.apply(add_noise)
    model.append(nn.Linear(model(torch.zeros(1, 4)).shape[1], 4, device=model[0].weight.device))
    model.append(copy.deepcopy(model[1]).to(model[0].weight.device))
    model.mask = torch.ones(4)
    return model


def built(strategy, on_device):
    with strategy.device_as_default(building=True) if on_device else torch.device("cpu"), strategy.building():
        module = elaborate_model()
        probe = torch.tensor([]).device  # how from_pretrained decides where to load the whole model
    model, _ = strategy.setup(lambda: module, lambda model: torch.optim.AdamW(model.parameters()))
    return module.mask.device.type, probe.type, model.state_dict()


@DEEPSPEED
@pytest.mark.parametrize("name", ["deepspeed_stage_3", "deepspeed_stage_3_offload"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_under_stage_3_a_constructor_finds_its_weights_where_it_built_them(name, device):
    with torch.device(device):
        expected = {key: value.cpu() for key, value in elaborate_model().state_dict().items()}
    *places, weights = launch(name, partial(built, on_device=device == "cuda"))
    assert places == [device, "cpu"]
    torch.testing.assert_close(weights, expected)
