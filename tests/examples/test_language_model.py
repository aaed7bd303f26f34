"""The demo, as a user runs it."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.examples.demo_runs import SCRIPT, fine_tune_under_three_engines, validation_losses
from tests.processes import run


@pytest.fixture(scope="module")
def demo():
    spec = importlib.util.spec_from_file_location("language_model", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_trains_under_zero_3_and_writes_an_ordinary_checkpoint(demo):
    output = run(sys.executable, SCRIPT, "--steps", 15, "--width", 32, "--layers", 1, timeout=240).stdout

    losses = list(validation_losses(output).values())
    assert "deepspeed_stage_3" in output
    assert "100%|" in output
    assert len(losses) == 6
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] - 1
    (path,) = re.findall(r"checkpoint: (.*\.ckpt)", output)
    assert Path(path).resolve().is_relative_to(Path("runs").resolve())
    model = demo.LanguageModel.load_from_checkpoint(path, map_location="cpu")
    validation = demo.split(demo.read_text(None))[1]
    assert model.network.head.weight is model.network.tokens.weight
    assert model.loss(validation.tensors).item() == pytest.approx(losses[-1], abs=1e-3)


def test_switches_text_strategy_devices_and_precision(demo, capsys):
    Path("my text.txt").write_text("to be, or not to be\r\n" * 300, encoding="utf-16", newline="")
    switches = ["--text", "my text.txt", "--strategy", "single_device", "--devices", "1", "--precision", "64-true"]

    demo.main([*switches, "--steps", "5", "--width", "16"])

    (path,) = Path("runs").rglob("*.ckpt")
    assert demo.read_text(Path("my text.txt")) == b"to be, or not to be\n" * 300
    assert torch.load(path)["state_dict"]["network.head.weight"].dtype is torch.float64
    assert len(validation_losses(capsys.readouterr().out)) == 6


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b"short", "too few"), (b"caf\xe9 " * 999, "Save it as UTF-8")]
)
def test_unusable_text_is_explained(demo, content, message):
    if content is not None:
        Path("text.txt").write_bytes(content)

    with pytest.raises(SystemExit, match=message):
        demo.main(["--text", "text.txt"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pretrained", "./no such folder"], "cannot be loaded"),
        (["--pretrained", "encoder"], "is a BertForMaskedLM, which does not continue text"),
        (["--pretrained", "encoder", "--width", "8"], "--width has no meaning with --pretrained"),
        (["--prompt", "Once"], "--prompt has no meaning without --pretrained"),
    ],
)
def test_an_unusable_model_or_flag_is_explained(demo, flags, message, capsys):
    from transformers import BertConfig

    BertConfig(architectures=["BertForMaskedLM"]).save_pretrained("encoder")

    with pytest.raises(SystemExit) as stopped:
        demo.main(flags)

    assert message in f"{stopped.value}{capsys.readouterr().err}"


@pytest.mark.timeout(900)
def test_a_pretrained_model_learns_resumes_under_other_engines_and_writes_text():
    fine_tune_under_three_engines()
