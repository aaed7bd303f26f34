"""Offload to disk. DeepSpeed compiles its I/O library for this, which takes minutes, so it runs only on request."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.strategies.deepspeed.support import PlainTorch, adam, assert_all_close, connect, on_ranks, outcome

pytestmark = pytest.mark.skipif(
    not os.environ.get("RANKWISE_TEST_NVME"), reason="set RANKWISE_TEST_NVME=1; needs a compiler, ninja and libaio-dev"
)
WIDTH = 801  # a rank's part must exceed 1 MiB, or DeepSpeed keeps it in memory


def tower():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1))


def trained_and_resumed(strategy):
    state = None
    for steps in (range(2), range(2, 4)):
        model, optimizer = strategy.setup(tower, adam)
        if state:
            model.load_state_dict(state[0])
            optimizer.load_state_dict(state[1])
        for step in steps:
            rows = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(step))
            strategy.backward(model(rows.chunk(strategy.world_size)[strategy.rank]).square().mean())
            strategy.step(optimizer, clip_norm=0.1)
        state = model.state_dict(), optimizer.state_dict()
    return model, optimizer, {path.name.split("-")[0] for path in Path("disk").rglob("*.swp")}


def on_disk():
    options = {
        "stage": 3,
        "offload_optimizer": True,
        "offload_optimizer_device": "nvme",
        "offload_parameters": True,
        "offload_params_device": "nvme",
        "nvme_path": "disk",
        "params_buffer_size": 1_000_000,
        "max_in_cpu": 0,
    }
    model, optimizer, files = connect(options).launch(trained_and_resumed)
    return outcome(model, optimizer), files


@pytest.mark.timeout(1200)
def test_weights_and_moments_on_disk_train_save_and_resume_exactly():
    Path("disk").mkdir()

    found, files = on_ranks(on_disk)

    assert {"exp_avg", "exp_avg_sq"} <= files
    assert any("param" in name for name in files)
    assert_all_close({"3 on disk": found}, outcome(*trained_and_resumed(PlainTorch())[:2]))
