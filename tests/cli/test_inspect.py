"""``rankwise inspect``."""

import tracemalloc
from argparse import Namespace
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import rankwise
from tests.checkpoints.problem import Module, loader
from tests.checkpoints.runs import FORMATS, connect, contents, fit, flip_a_bit
from tests.cli.test_commands import cli  # noqa: F401
from tests.flags import ON_CPU

# ruff: noqa: F811
both_formats = pytest.mark.parametrize("checkpoint_format", FORMATS)


@both_formats
def test_it_says_what_a_checkpoint_holds_and_what_wrote_it(cli, checkpoint_format, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    fit("auto", 1, checkpoint_format, None, "last.ckpt", 3)
    report, model = cli("inspect", "last.ckpt", "--json"), Module()
    own = [*model.parameters(), *model.buffers()]
    assert (report["format"], report["version"], report["step"]) == (checkpoint_format, 2, 3)
    assert (report["weights"]["tensors"], report["weights"]["elements"]) == (len(own), sum(map(torch.numel, own)))
    assert (len(report["optimizers"]), report["schedulers"], report["verified"]) == (1, 1, False)
    assert (report["writer"]["rankwise"], report["writer"]["lightning"]) == (rankwise.__version__, pl.__version__)
    text = cli("inspect", "last.ckpt", "--verify")
    assert all(words in text for words in ("world size 1", "slurm-7", "float32", "every checksum matches")), text

    saved = contents("last.ckpt")["state_dict"]
    for name in ("net.first.weight", "net.last.weight"):
        flip_a_bit("last.ckpt", saved[name])
    error = cli("inspect", "last.ckpt", "--verify", "--json", status=1)["error"]
    assert all(words in error for words in ("'last.ckpt'", "state_dict.net.first.weight", "state_dict.net.last.weight"))


def test_it_reads_older_and_foreign_checkpoints_and_runs_no_code_unasked(cli):
    for path in (Path(__file__).parents[1] / "checkpoints" / "stored").glob("v1-*"):
        report = cli("inspect", str(path), "--verify", "--json")
        assert (report["version"], report["step"], report["verified"]) == (1, 3, True)
    stock = pl.Trainer(max_steps=2, **ON_CPU)
    stock.fit(Module(), loader())
    stock.save_checkpoint("stock.ckpt")
    assert f"a Trainer, lightning {pl.__version__}" in cli("inspect", "stock.ckpt", "--verify")

    connect().launch(lambda strategy: strategy.save("objects", arguments=Namespace(lr=1)))
    report = cli("inspect", "objects", "--verify", "--json")
    assert (report["verified"], "--trust" in report["note"]) == (True, True)
    assert "arguments" in cli("inspect", "objects", "--trust", "--json")["keys"]
    assert "no such file" in cli("inspect", "absent", status=1)


@both_formats
def test_verifying_holds_no_whole_tensor(cli, checkpoint_format):
    def save(strategy):
        strategy.save("large", model=strategy.setup(lambda: nn.Linear(2048, 2048))[0])

    connect(checkpoint_format=checkpoint_format).launch(save)
    cli("inspect", "large")  # so that imports do not count
    tracemalloc.start()
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            assert cli("inspect", "large", "--verify", "--json")["verified"]
            in_python = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max([in_python, *(event.cpu_memory_usage for event in profile.events())]) < 2048 * 2048  # a quarter of it
