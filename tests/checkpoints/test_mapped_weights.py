"""The whole weights that a run hands back are in no rank's own memory."""

import os
import re
import sys
import tempfile
import warnings
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import rankwise
from rankwise.checkpoints import scratch
from tests.checkpoints.runs import connect, contents
from tests.flags import ON_CPU
from tests.tasks import Task

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the weights are copied")
each_engine = pytest.mark.parametrize("engine", ["fsdp", "deepspeed_stage_3"])
WIDTH, LAYERS = 601, 3
INPUTS = torch.randn(6, WIDTH, generator=torch.Generator().manual_seed(1))


class Wide(Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    def forward(self, batch):
        return self.layers(batch).square().mean()

    def test_step(self, batch):
        self.log("loss", self(batch), sync_dist=True, batch_size=len(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def reference(steps):
    model = Wide()
    optimizer = model.configure_optimizers()
    for _ in range(steps):
        optimizer.zero_grad()
        model(INPUTS).backward()
        optimizer.step()
    return model


def backing(tensor):
    """The inode of the file that holds the tensor (0 for none), and the kB that this process has to itself there."""
    for area in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        span, _, _, _, inode = area.split()[:5]
        start, end = (int(address, 16) for address in span.split("-"))
        if start <= tensor.data_ptr() < end:
            return int(inode), int(re.search(r"Anonymous:\s+(\d+)", area)[1])
    raise AssertionError("not mapped")


def train_and_hand_back(strategy):
    model, optimizer = strategy.setup(Wide, Wide.configure_optimizers)
    strategy.backward(model(INPUTS[strategy.rank :: strategy.world_size]))
    strategy.step(optimizer)
    with warnings.catch_warnings(record=True) as warned, mock.patch.object(tempfile, "tempdir", "temporary"):
        warnings.simplefilter("always")
        strategy.detach()
    module = strategy.module
    torch.testing.assert_close(module.state_dict(), reference(1).state_dict())
    return module, [str(warning.message) for warning in warned if "TMPDIR" in str(warning.message)]


def look_at_the_weights(strategy):
    module, warned = train_and_hand_back(strategy)
    backings = strategy.gather_objects([backing(layer.weight) for layer in module.layers])
    assert (warned, os.listdir("temporary")) == ([], [])

    weight = module.layers[0].weight.detach()
    weight.add_(strategy.rank)
    strategy.barrier()
    torch.testing.assert_close(weight, reference(1).layers[0].weight + strategy.rank)
    sent = ForkingPickler.loads(ForkingPickler.dumps(weight))  # as to a loader worker that is spawned
    assert torch.equal(sent, weight)
    return backings


@each_engine
def test_the_ranks_of_a_host_share_one_file_for_each_weight_and_edit_it_apart(engine):
    Path("temporary").mkdir()
    first, *others = connect(engine, 3, "sharded").launch(look_at_the_weights)
    assert others == [first, first]
    assert len({inode for inode, _ in first} - {0}) == LAYERS
    assert [own_kilobytes for _, own_kilobytes in first] == [0] * LAYERS


def with_room_for_one_weight(strategy):
    with mock.patch.object(scratch.shutil, "disk_usage", return_value=mock.Mock(free=3 * 4 * WIDTH**2)):
        module, warned = train_and_hand_back(strategy)
    return [backing(layer.weight)[0] != 0 for layer in module.layers], warned


def test_what_would_crowd_the_disk_goes_into_memory_with_a_warning():
    Path("temporary").mkdir()
    mapped, (warning,) = connect("fsdp", 2, "sharded").launch(with_room_for_one_weight)
    assert mapped == [True, False, False]
    assert warning.startswith("3 MB of whole tensors")


def on_a_disk_for_one_checkpoint_and_a_half(strategy):
    def disk_usage(_):
        files = re.findall(r"^(\w+)-(\w+) .*/temporary/", Path("/proc/self/maps").read_text(), re.MULTILINE)
        return mock.Mock(free=size * 3 // 2 - sum(int(end, 16) - int(start, 16) for start, end in files))

    size = 12 * LAYERS * WIDTH**2
    model, optimizer = strategy.setup(Wide, lambda module: torch.optim.Adam(module.parameters()))
    strategy.backward(model(INPUTS))
    strategy.step(optimizer)
    with mock.patch.object(scratch.shutil, "disk_usage", disk_usage), mock.patch.object(scratch, "_SPARE_BYTES", 0):
        with mock.patch.object(tempfile, "tempdir", "temporary"), pytest.warns(match="TMPDIR"):
            gathered = strategy.state.weights(), strategy.state.optimizer_state(optimizer)
            while_saving = disk_usage(gathered).free
            del gathered
            strategy.detach()
        return while_saving / size, disk_usage(None).free / size


def test_temporary_files_leave_room_for_the_checkpoint():
    Path("temporary").mkdir()
    shares = connect("fsdp", 1).launch(on_a_disk_for_one_checkpoint_and_a_half)
    assert all(1 <= share < 1.2 for share in shares)


def fit_save_test_and_fit_again(strategy):
    module, losses = Wide(), []
    for name in ("once.ckpt", "twice.ckpt"):
        flags = {"strategy": strategy.plan.strategy, "devices": 2, "checkpoint_format": "sharded", "max_steps": 1}
        fitter = rankwise.Trainer(**ON_CPU | flags)
        fitter.fit(module, DataLoader(INPUTS, 3))
        assert backing(module.layers[0].weight)[0] != 0
        fitter.save_checkpoint(name)
        losses.append(fitter.test(module, DataLoader(INPUTS, 3), verbose=False)[0]["loss"])
    return losses


@each_engine
def test_a_trainer_saves_tests_and_trains_on_from_mapped_weights(engine):
    losses = connect(engine, 2).launch(fit_save_test_and_fit_again)
    assert losses == pytest.approx([reference(steps)(INPUTS).item() for steps in (1, 2)], abs=1e-6)
    torch.testing.assert_close(contents("once.ckpt")["state_dict"], reference(1).state_dict())
    torch.testing.assert_close(contents("twice.ckpt")["state_dict"], reference(2).state_dict())
