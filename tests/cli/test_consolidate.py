"""``rankwise consolidate`` to safetensors."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from rankwise.cli import main
from tests.checkpoints.runs import FORMATS, connect, flip_a_bit


def make_model():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 1).bfloat16(), nn.Linear(600, 600), nn.Linear(600, 600), nn.BatchNorm1d(3))
    net[2].weight = net[1].weight
    net.register_buffer("mask", torch.tensor([[True, False, True], [False, False, True]]).T)
    net.register_buffer("nothing", torch.empty(0, 2))
    return nn.ModuleDict({"net": net, "network": nn.Linear(2, 2)})


@pytest.mark.parametrize("checkpoint_format", FORMATS)
def test_the_weights_of_either_format_load_in_safetensors(checkpoint_format, capsys):
    connect(checkpoint_format=checkpoint_format).launch(lambda s: s.save("last.ckpt", model=s.setup(make_model)[0]))
    model = make_model()
    assert main(["consolidate", "last.ckpt", "all.safetensors"]) == 0
    torch.testing.assert_close(load_file("all.safetensors"), dict(model.state_dict()), atol=0, rtol=0)
    assert main(["consolidate", "last.ckpt", "out/net.safetensors", "--prefix", "net"]) == 0
    torch.testing.assert_close(load_file("out/net.safetensors"), dict(model["net"].state_dict()), atol=0, rtol=0)

    assert main(["consolidate", "last.ckpt", "bad.safetensors", "--prefix", "ne"]) == 1
    assert "start with net, network" in capsys.readouterr().err
    assert main(["consolidate", "last.ckpt", "bad.ckpt", "--prefix", "net"]) == 1
    flip_a_bit("last.ckpt", model["net"][1].weight.detach())
    assert main(["consolidate", "last.ckpt", "bad.safetensors"]) == 1
    assert "damaged" in capsys.readouterr().err
    assert sorted(each.name for each in Path().iterdir()) == ["all.safetensors", "last.ckpt", "out"]
