import os
from importlib.util import find_spec

import pytest
import torch

from rankwise.launchers.spawn import preload
from tests import stand_in

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

# Ranks started with launcher="spawn" are forks of one server, so these imports are paid once a test run.
preload("pytest", "lightning.pytorch", "rankwise.lightning.trainer", "rankwise.testing")
preload("rankwise.strategies.ddp", "rankwise.strategies.fsdp", "torch.distributed.tensor.experimental")
if stand_in.is_loaded() or not torch.cuda.device_count():  # an engine may open a real GPU, which no fork could use
    preload(*(engine for engine in ("deepspeed", "fairscale") if find_spec(engine)))
    if find_spec("deepspeed"):
        preload("tests.warm_deepspeed")
if find_spec("horovod"):
    preload("horovod.torch")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in a folder of its own, and leaves the environment as it found it."""
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)
