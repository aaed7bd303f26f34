"""What ``strategy.save`` keeps, and what ``strategy.load`` gives back."""

from argparse import Namespace

import pytest
import torch
from torch import nn

from rankwise import CheckpointError, ConfigurationError
from tests.checkpoints.problem import Module, assert_state_after, loader, make_optimizer, plain_loop
from tests.checkpoints.runs import FORMATS, connect, contents

both_formats = pytest.mark.parametrize("checkpoint_format", FORMATS)


@both_formats
def test_values_and_further_modules_come_back(checkpoint_format):
    def run(strategy):
        model, _ = strategy.setup(Module, make_optimizer)
        teacher, pupil = nn.Linear(2, 3), nn.Linear(2, 3)
        strategy.save("a folder/é::1.ckpt", model=model, teacher=teacher, step=3, best={"loss": torch.ones(2)})
        rest = strategy.load("a folder/é::1.ckpt", model=model, teacher=pupil)
        torch.testing.assert_close(rest, {"step": 3, "best": {"loss": torch.ones(2)}})
        torch.testing.assert_close(pupil.state_dict(), teacher.state_dict())

    connect(checkpoint_format=checkpoint_format).launch(run)


def test_optimizers_are_matched_by_name_in_any_order():
    def two(model):
        return [torch.optim.SGD(layer.parameters(), lr=lr) for layer, lr in zip(model, (0.1, 0.2), strict=True)]

    def run(strategy):
        _, (first, second) = strategy.setup(lambda: nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), two)
        strategy.save("both.ckpt", critic=second, generator=first)
        first.param_groups[0]["lr"] = second.param_groups[0]["lr"] = 9.0
        strategy.load("both.ckpt", critic=second)
        assert [optimizer.param_groups[0]["lr"] for optimizer in (first, second)] == [9.0, 0.2]
        with pytest.raises(CheckpointError, match=r"both.ckpt.*\['generator', 'critic'\].*\['other'\]"):
            strategy.load("both.ckpt", other=first)

    connect().launch(run)
    assert [saved["param_groups"][0]["lr"] for saved in contents("both.ckpt")["optimizer_states"]] == [0.1, 0.2]


def test_loading_weights_alone_leaves_the_data_position():
    def run(strategy):
        model, _ = strategy.setup(Module, make_optimizer)
        batches = strategy.shard(loader())
        strategy.load("middle.ckpt", model=model)
        return len(list(batches))

    connect().launch(plain_loop, None, "middle.ckpt", 3)
    assert connect().launch(run) == len(loader())


@both_formats
def test_objects_load_only_from_a_trusted_file(checkpoint_format):
    def run(strategy):
        strategy.save("run.ckpt", arguments=Namespace(lr=0.1))
        with pytest.raises(CheckpointError, match=r"run.ckpt.*argparse.Namespace.*weights_only=False"):
            strategy.load("run.ckpt")
        assert strategy.load("run.ckpt", weights_only=False) == {"arguments": Namespace(lr=0.1)}

    connect(checkpoint_format=checkpoint_format).launch(run)


def test_arguments_that_cannot_work_are_refused():
    def run(strategy):
        model, optimizer = strategy.setup(Module, make_optimizer)
        strategy.save("weights.ckpt", model=model, step=1)
        with pytest.raises(ConfigurationError, match="state_dict= is a name"):
            strategy.save("other.ckpt", state_dict={})
        with pytest.raises(ConfigurationError, match="step=0 cannot be restored in place"):
            strategy.load("weights.ckpt", step=0)
        with pytest.raises(CheckpointError, match=r"weights.ckpt.*nothing for optimizer="):
            strategy.load("weights.ckpt", model=model, optimizer=optimizer)

    connect().launch(run)


@both_formats
def test_fsspec_urls(checkpoint_format, tmp_path):
    url = f"memory://{tmp_path.name}/last.ckpt"
    for source, target, until in ((None, url, 2), (url, url, 4), (url, "local.ckpt", 6)):
        connect(checkpoint_format=checkpoint_format).launch(plain_loop, source, target, until)
    assert_state_after(contents("local.ckpt"), 6)


def test_one_path_can_change_format_back_and_forth(tmp_path):
    for step, checkpoint_format in enumerate(("single", "sharded", "sharded", "single"), 1):
        source = "run/last.ckpt" if step > 1 else None
        connect(checkpoint_format=checkpoint_format).launch(plain_loop, source, "run/last.ckpt", step)
        assert_state_after(contents("run/last.ckpt"), step)
        assert [path.name for path in (tmp_path / "run").iterdir()] == ["last.ckpt"]
        assert len(list(tmp_path.glob("run/last.ckpt/save-*"))) == (checkpoint_format == "sharded")
