"""A fingerprint changes with what a checkpoint would hold, and nothing in a module makes taking one fail."""

import numpy
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from rankwise.checkpoints.fingerprint import fingerprint
from rankwise.checkpoints.state import TrainingState

LARGE = 2**20 + 1


class Holds(nn.Linear):
    def __init__(self, value):
        super().__init__(2, 2)
        self.value = value

    def get_extra_state(self):
        return self.value


def of(module, *optimizers):
    return fingerprint(TrainingState(module, optimizers), [])


@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.int64, torch.int8, torch.bool]
)
def test_one_element_of_any_tensor_changes_it(dtype, size):
    module = Holds(torch.zeros(size, dtype=dtype))
    before = of(module)
    assert before is not None and of(module) == before
    module.value[-1] = 1
    assert of(module) not in (before, None)


@pytest.mark.parametrize(
    ("value", "changed"),
    [
        (torch.arange(4), torch.arange(4).roll(1)),
        (numpy.zeros(2), numpy.ones(2)),
        ({"seen": {1}}, {"seen": {2}}),
        (OmegaConf.create({"a": "???"}, flags={"readonly": True}), OmegaConf.create({"a": 1})),
        (torch.tensor(torch.nan), torch.tensor(0.0)),
    ],
    ids=["order", "numpy", "set", "read-only config", "nan"],
)
def test_extra_state_of_any_kind_counts(value, changed):
    module = Holds(value)
    before = of(module)
    assert before is not None and of(module) == before
    module.value = changed
    assert of(module) not in (before, None)


def test_an_optimizers_options_count():
    module = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    before = of(module, optimizer)
    optimizer.param_groups[0]["lr"] = 0.2
    assert of(module, optimizer) not in (before, None)


@pytest.mark.parametrize("module", [Holds(lambda: 0), Holds(torch.eye(2).to_sparse()), nn.LazyLinear(2)])
def test_what_cannot_be_read_gives_none(module):
    assert of(module) is None
