import copy
import re
import sys

import torch
from torch.utils.data import DataLoader

from examples.gan import GAN, points_and_noise
from tests.lightning.projects import assert_same_weights, stock_trainer, two_ranks
from tests.processes import ROOT, run


def test_the_generator_finds_the_real_points_on_two_devices():
    output = run(sys.executable, ROOT / "examples/gan.py", "--devices", "2").stdout
    (distance,) = re.findall(r"mean is ([\d.]+) from the real one", output)
    assert float(distance) < 0.6  # 2.2 before training


def test_two_ranks_take_the_steps_that_lightning_takes_on_one_device():
    torch.manual_seed(0)
    model = GAN()
    expected, data = copy.deepcopy(model), points_and_noise(64)
    stock_trainer(max_epochs=1).fit(expected, DataLoader(data, 16))
    two_ranks(max_epochs=1).fit(model, DataLoader(data, 8))
    assert_same_weights(model, expected)
