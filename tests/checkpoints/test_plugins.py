"""A user's ``CheckpointIO``, and a module's own ways of loading."""

import os
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

from rankwise import CheckpointError, ConfigurationError, RankFailedError
from tests.checkpoints.problem import Module, assert_state_after, loader
from tests.checkpoints.runs import contents, fit, trainer


class Suffixed(CheckpointIO):
    """Written for Lightning 2.5, so it takes no ``weights_only``."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        with open(f"{path}.mine", "xb") as file:  # a second rank would fail here
            torch.save(checkpoint, file)

    def load_checkpoint(self, path, map_location=None):
        return torch.load(f"{path}.mine")

    def remove_checkpoint(self, path):
        os.remove(f"{path}.mine")


def test_a_plugin_saves_and_loads_the_whole_state():
    fit("fsdp", 2, "single", None, "first", 2, plugins=[Suffixed()])
    fit("auto", 1, "single", "first", "second", 4, plugins=[Suffixed()]).strategy.remove_checkpoint("first")
    assert os.listdir() == ["second.mine"]
    assert_state_after(contents("second.mine"), 4)


class FailsAtStepThree(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        if checkpoint["global_step"] == 3:
            raise OSError("gone")
        super().save_checkpoint(checkpoint, path)


@pytest.mark.parametrize("wrap", [AsyncCheckpointIO, lambda io: io])
def test_a_plugins_failure_is_raised_and_the_previous_file_stays(wrap):
    callback = ModelCheckpoint("run", "{step}", every_n_train_steps=1)
    fitter = trainer(max_steps=3, callbacks=[callback], enable_checkpointing=True, plugins=[wrap(FailsAtStepThree())])
    with pytest.raises(CheckpointError, match=r"step=3.ckpt.*gone"):
        fitter.fit(Module(), loader())
    assert os.listdir("run") == ["step=2.ckpt"]


def test_lightnings_asynchronous_plugin_needs_no_inner_one():
    fit("auto", 1, "single", None, "last.ckpt", 2, plugins=[AsyncCheckpointIO()])
    assert_state_after(contents("last.ckpt"), 2)


def test_options_that_would_be_ignored_are_refused():
    with pytest.raises(ConfigurationError, match=r"'sharded'.*Suffixed"):
        trainer(checkpoint_format="sharded", plugins=[Suffixed()])
    with pytest.raises(ConfigurationError, match="storage_options="):
        fit("auto", 1, "single", None, "last.ckpt", 1).save_checkpoint("other.ckpt", storage_options={"acl": "x"})


class RenamesOldKeys(Module):
    def load_state_dict(self, state_dict, strict=True):
        return super().load_state_dict({key.replace("old.", "net."): each for key, each in state_dict.items()}, strict)


def test_a_module_may_mend_keys_that_do_not_fit():
    fit("auto", 1, "single", None, "old.ckpt", 2)
    checkpoint = contents("old.ckpt")
    checkpoint["state_dict"] = {key.replace("net.", "old."): each for key, each in checkpoint["state_dict"].items()}
    torch.save(checkpoint, "old.ckpt")
    fit("auto", 1, "single", "old.ckpt", "new.ckpt", 4, RenamesOldKeys())
    assert_state_after(contents("new.ckpt"), 4)


class Crashes(Module):
    def on_train_batch_start(self, batch, index):
        if index == 2:
            raise KeyError("crash")


def test_saving_on_an_exception():
    with pytest.raises(KeyError):
        trainer(max_steps=4, callbacks=[OnExceptionCheckpoint(".")], enable_checkpointing=True).fit(Crashes(), loader())
    assert_state_after(contents("on_exception.ckpt"), 2)


def test_shards_left_by_a_failure_are_never_saved_as_the_model():
    fitter = trainer("fsdp", 2, max_steps=4, callbacks=[OnExceptionCheckpoint(".")], enable_checkpointing=True)
    with pytest.raises(RankFailedError, match="crash"):
        fitter.fit(Crashes(), loader(2))
    assert not Path("on_exception.ckpt").exists()
