"""What is particular to the sharded format: shares, background writing, and Lightning's callbacks and hooks."""

import os
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed import checkpoint as dcp

from rankwise import CheckpointError
from rankwise.checkpoints import deferred, directory, wait_for_saves
from tests.checkpoints.problem import Module, assert_state_after, loader, plain_loop, reference
from tests.checkpoints.runs import connect, contents, fit, trainer


@contextmanager
def storage_that(behaves):
    """Call ``behaves`` before each rank's part is written."""
    write = directory.write_part
    with mock.patch.object(directory, "write_part", lambda *args: (behaves(), write(*args))):
        yield


def train_on_while_saving(strategy):
    model, _ = strategy.setup(Module)
    notes = {"seen": torch.zeros(2)}
    storage_is_free = threading.Event()
    with storage_that(lambda: storage_is_free.wait(60)):
        strategy.save("last.ckpt", model=model, notes=notes)
        for tensor in (*model.parameters(), *model.buffers(), notes["seen"]):
            tensor.detach().add_(1)
        assert not Path("last.ckpt").exists()
        strategy.barrier()
        storage_is_free.set()
        wait_for_saves(strategy)
    assert Path("last.ckpt").exists()


def test_save_returns_before_writing_and_keeps_the_values_of_that_moment():
    connect("ddp", 2, "sharded").launch(train_on_while_saving)
    saved = contents("last.ckpt")
    torch.testing.assert_close(saved["state_dict"], Module().state_dict(), atol=0, rtol=0)
    assert saved["notes"]["seen"].tolist() == [0, 0]
    assert saved["state_dict"]["net.left.weight"].is_set_to(saved["state_dict"]["net.right.weight"])


def save_and_load_without_the_whole(strategy):
    model, optimizer = strategy.setup(
        lambda: nn.Sequential(*(nn.Linear(128, 128) for _ in range(12))), lambda net: torch.optim.Adam(net.parameters())
    )
    strategy.backward(model(torch.ones(1, 128)).sum())
    strategy.step(optimizer)
    # These three are the ways in which a rank could come to hold everything.
    with (
        mock.patch.multiple(strategy.state, weights=None, optimizer_state=None),
        mock.patch.object(deferred, "_kept", None),
    ):
        strategy.save("last.ckpt", model=model, optimizer=optimizer)
        strategy.load("last.ckpt", model=model, optimizer=optimizer)


def test_each_rank_gathers_and_writes_only_its_share():
    connect("fsdp", 3, "sharded").launch(save_and_load_without_the_whole)
    whole = 3 * 12 * 128 * 129 * 4
    shares = [part.stat().st_size / whole for part in Path("last.ckpt").rglob("*.distcp")]
    assert len(shares) == 3
    assert all(0.3 < share < 0.4 for share in shares), shares


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_own_loader_reads_the_directory():
    connect("ddp", 2, "sharded").launch(plain_loop, None, "last.ckpt", 2)
    wanted = {"state_dict": {"net.first.weight": torch.empty(7, 5), "net.last.weight": torch.empty(5, 7)}}
    dcp.load(wanted, checkpoint_id="last.ckpt")
    for name, weight in wanted["state_dict"].items():
        torch.testing.assert_close(weight, reference(2)["state_dict"][name])


def test_a_save_that_nobody_waits_for_still_fails_the_launch():
    with storage_that(mock.Mock(side_effect=OSError("gone"))), pytest.raises(CheckpointError, match=r"last.*gone"):
        connect(checkpoint_format="sharded").launch(plain_loop, None, "last.ckpt", 1)


def test_a_save_under_way_survives_an_exception():
    def run(strategy):
        plain_loop(strategy, None, "last.ckpt", 1)
        raise KeyError("after the save")

    with storage_that(lambda: threading.Event().wait(0.2)), pytest.raises(KeyError):
        connect(checkpoint_format="sharded").launch(run)
    assert_state_after(contents("last.ckpt"), 1)


def fit_with(callback, steps, **arguments):
    fitter = trainer(checkpoint_format="sharded", max_steps=steps, callbacks=[callback], enable_checkpointing=True)
    fitter.fit(Module(), loader(), **arguments)


def test_model_checkpoint_removes_the_old_one_only_once_the_new_one_is_whole():
    third_fails = mock.Mock(side_effect=[None, None, OSError("gone")])
    with storage_that(third_fails), pytest.raises(CheckpointError, match="gone"):
        fit_with(ModelCheckpoint("run", "{step}", every_n_train_steps=1), 3)
    assert os.listdir("run") == ["step=2.ckpt"]
    assert_state_after(contents("run/step=2.ckpt"), 2)


def test_model_checkpoint_gives_no_name_twice():
    with storage_that(lambda: threading.Event().wait(0.2)):
        fit_with(ModelCheckpoint("run", "same", monitor="step", every_n_train_steps=1, save_top_k=2), 2)
    assert {name: contents(f"run/{name}")["global_step"] for name in os.listdir("run")} == {
        "same.ckpt": 1,
        "same-v1.ckpt": 2,
    }


@pytest.mark.parametrize("save_last", [True, "link"])
def test_resuming_from_last(save_last):
    for steps, source in ((3, None), (5, "last")):
        fit_with(ModelCheckpoint("run", every_n_train_steps=1, save_last=save_last), steps, ckpt_path=source)
        assert_state_after(contents("run/last.ckpt"), steps)


class EditsItsCheckpoint(Module):
    def on_save_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        weights["net.last.weight"].mul_(2)
        weights["net.last.bias"] = weights["net.last.bias"] + 1
        checkpoint["moved"] = [weights.pop("net.first.weight")]
        if self.global_rank == 0:
            del weights["net.frozen.weight"]

    def on_load_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        weights["net.last.weight"].div_(2)
        weights["net.last.bias"] = weights["net.last.bias"] - 1
        weights["net.first.weight"] = checkpoint["moved"][0]
        weights["net.frozen.weight"] = Module().net.frozen.weight


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_hooks_may_drop_move_and_edit_tensors(strategy):
    fit(strategy, 2, "sharded", None, "edited.ckpt", 2, EditsItsCheckpoint())
    saved = contents("edited.ckpt")
    assert "net.frozen.weight" not in saved["state_dict"]
    torch.testing.assert_close(
        saved["state_dict"]["net.last.weight"], 2 * reference(2)["state_dict"]["net.last.weight"]
    )

    resumed = fit(strategy, 2, "sharded", "edited.ckpt", "again.ckpt", 4, EditsItsCheckpoint()).lightning_module
    torch.testing.assert_close(resumed.state_dict(), reference(4)["state_dict"], atol=1e-5, rtol=0)
