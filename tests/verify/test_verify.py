"""``rankwise verify`` on scripts that are right, and on scripts with one known fault each."""

import json
import socket
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from rankwise.cli import main

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
TRAINER, LOOP = HERE / "trainer_script.py", HERE / "loop_script.py"


@pytest.fixture
def verify(capfd):
    def run(*words):
        status = main(["verify", "--json", "--steps", "3", *map(str, words)])
        report = json.loads(capfd.readouterr().out)
        assert report["ok"] == (status == 0)
        return status, report

    return run


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (TRAINER, "right --steps 5 --strategy fsdp"),
        (TRAINER, "accumulating"),
        (TRAINER, "batch_norm --sync-batchnorm"),
        (TRAINER, "gathered"),
        (TRAINER, "mean_over"),
        (TRAINER, "global_batch --option global_batch_size=5"),
        (LOOP, "right --strategy ddp2 --num-nodes 2 --precision 64-true"),
        (LOOP, "mean_over --devices 3"),
        (EXAMPLES / "contrastive.py", ""),
        (EXAMPLES / "gan.py", ""),
        (EXAMPLES / "plain_loop.py", "-- --strategy ddp_sharded"),
        (EXAMPLES / "language_model.py", "-- --width 8 --layers 1 --batch-size 4 --strategy ddp"),
    ],
    ids=lambda value: getattr(value, "stem", value),
)
def test_a_right_script_agrees(verify, script, words):
    status, report = verify(script, *words.split())
    assert (status, report["steps"]) == (0, 5 if "--steps" in words else 3), report
    assert not list(Path().iterdir())


def test_a_caller_that_has_used_openmp_can_check_a_script_that_starts_its_own_ranks(verify, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    torch.ones(2**22).sum()  # a fork has none of the threads that this starts, but would wait for them
    assert verify(TRAINER, "accumulating")[0] == 0


@pytest.mark.parametrize(
    ("script", "words", "step", "kind", "cause", "text"),
    [
        (TRAINER, "token_mean", 1, "loss", "token_mean", 'return {"loss": loss, "mean_over": n}'),
        (TRAINER, "wrong_count", 1, "loss", "wrong_mean_over", "mean_over is 4 and 4"),
        (TRAINER, "batch_norm", 1, "loss", "batch_norm", "norm (BatchNorm1d)"),
        (TRAINER, "contrastive", 1, "loss", "loss_across_rows", "sync_grads=True"),
        (TRAINER, "summed", 1, "loss", "summed_loss", "0.5 times"),  # which both clipping and Adam would hide
        (TRAINER, "scaled_rate", 1, "setting", "setting_follows_ranks", "lr is"),
        (TRAINER, "counting", 2, "buffer", "buffer_statistic", "uses"),
        (TRAINER, "stream", 1, "rows", "unsplit_data", "shard_streams=True"),
        (LOOP, "masked_mean", 1, "loss", "token_mean", "strategy.backward(loss, mean_over=n)"),
        (LOOP, "drawn_rate", 1, "setting", "ranks_decide_alone", "on rank 1"),
        (LOOP, "normalised --strategy ddp_sharded", 1, "weight", "optimizer", "0.weight"),
    ],
    ids=lambda value: getattr(value, "stem", None),
)
def test_a_fault_is_named_with_its_cause_and_no_other(verify, script, words, step, kind, cause, text):
    status, report = verify(script, *words.split())
    difference = report["difference"]
    assert (status, report["verdict"]) == (1, "differ"), report
    assert (difference["step"], difference["kind"]) == (step, kind), report
    assert [each["kind"] for each in difference["causes"]] == [cause], report
    assert text in " ".join([difference["summary"], *(f"{x['explanation']} {x['fix']}" for x in difference["causes"])])


@pytest.mark.parametrize(
    ("script", "words", "status", "text"),
    [
        (TRAINER, "crash_on_a_rank", 1, "runs in one process, but fails on the ranks: KeyError: 'a label'"),
        (TRAINER, "crash", 3, "fails in one process too: KeyError: 'a label'"),
        (TRAINER, "python_noise", 3, "draws from Python's random module"),
        (LOOP, "right --strategy tpu_spawn", 1, "fails on the ranks: ConfigurationError: strategy='tpu_spawn'"),
        (LOOP, "idle", 3, "ended without an optimizer step"),
        (LOOP, "without_rankwise", 3, "SGD that rankwise does not drive"),
        (EXAMPLES / "gan.py", "--stpes 3", 3, "unrecognized arguments: --stpes"),
    ],
    ids=lambda value: getattr(value, "stem", None),
)
def test_a_run_that_cannot_be_compared_says_why(capfd, script, words, status, text):
    found = main(["verify", str(script), *words.split()])
    printed = capfd.readouterr().out
    assert found == status and text in printed, printed


def test_files_and_loggers_are_left_alone(verify, tmp_path):
    (tmp_path / "runs" / "old").mkdir(parents=True)
    for name in ("train.log", "runs/last.ckpt", "runs/best.ckpt", "runs/old/first.ckpt"):
        Path(name).write_text(name)
    torch.save(torch.randn(8, 2), "rows.pt")

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before, path = contents(), list(sys.path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        status, report = verify(HERE / "writing_script.py", tmp_path / "runs", server.getsockname()[1])
        assert (status, report["steps"]) == (0, 2), report
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert contents() == before and sys.path == path


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ([], "No script"),
        (["missing.py"], "does not exist"),
        ([LOOP, "--steps", "0"], "--steps 0 is not a count"),
        ([LOOP, "--tolerance", "5"], "not between 0 and 1"),
        ([LOOP, "--accelerator", "gpu"], "runs on this machine's CPUs"),
        ([LOOP, "--devices", "100000"], "would start 100000 processes"),
        ([LOOP, "--strategy", "fdsp"], "Did you mean 'fsdp'"),
    ],
)
def test_bad_flags_start_nothing(verify, words, text):
    status, report = verify(*words)
    assert status == 1 and text in report["error"]
