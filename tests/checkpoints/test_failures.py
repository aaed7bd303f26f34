"""A failed save leaves the previous checkpoint whole, and a bad file is named with its cause on every rank."""

import json
import os
import pickle
import resource
import shutil
import signal
import sys
import threading
import zipfile
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
from torch import nn

from rankwise import CheckpointError
from rankwise.checkpoints import wait_for_saves
from tests.checkpoints.problem import Module, loader, make_optimizer, plain_loop
from tests.checkpoints.runs import FORMATS, connect, contents, fit, message_of, trainer

both_formats = pytest.mark.parametrize("checkpoint_format", FORMATS)


def save_to_a_full_disk(strategy, full_rank):
    model, _ = strategy.setup(lambda: nn.Sequential(*(nn.Linear(100, 100) for _ in range(4))))

    def save(path, step):
        strategy.save(path, model=model, step=step)
        wait_for_saves(strategy)

    save("run/last.ckpt", 1)
    before = sorted(Path("run").rglob("*"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if strategy.rank == full_rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    messages = [message_of(lambda path=path: save(path, 2)) for path in ("run/last.ckpt", "run/new.ckpt")]
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    strategy.barrier()
    assert sorted(Path("run").rglob("*")) == before
    assert strategy.load("run/last.ckpt", model=model) == {"step": 1}
    save("run/last.ckpt", 3)
    return strategy.gather_objects(messages)


@pytest.mark.parametrize(("checkpoint_format", "full_rank"), [("single", 0), ("sharded", 0), ("sharded", 1)])
def test_a_full_disk_keeps_the_previous_checkpoint_and_tells_every_rank(checkpoint_format, full_rank):
    first, second = connect("ddp", 2, checkpoint_format).launch(save_to_a_full_disk, full_rank)
    assert first == second
    for message, name in zip(first, ("last", "new"), strict=True):
        assert f"'run/{name}.ckpt' on rank {full_rank}" in message
        assert "File too large" in message
    assert contents("run/last.ckpt")["step"] == 3


def save_step(strategy, step, before=lambda: None):
    model, _ = strategy.setup(lambda: nn.Linear(3, 3))
    nn.init.constant_(model.weight, step)
    before()
    strategy.save("run/last.ckpt", model=model, step=step)


def save_and_die(checkpoint_format, moment):
    """Send SIGKILL to this process at the save's ``moment``-th call of a function that changes storage."""
    calls = iter(range(moment))

    def count(_, event, function):
        changes = event == "c_call" and function.__name__ in (
            *("open", "write", "fsync", "replace", "rename", "mkdir", "rmdir", "remove", "unlink"),
            *("write_record", "write_end_of_file"),
        )
        if changes and next(calls, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    def arm():
        threading.setprofile(count)
        sys.setprofile(count)

    connect(checkpoint_format=checkpoint_format).launch(save_step, 2, arm)
    os._exit(0)


def kill_at_every_moment(_, checkpoint_format, overwrite):
    """Runs in a fresh process."""
    torch.set_num_threads(1)  # a fork would wait for ever for OpenMP threads that this process had started
    connect(checkpoint_format=checkpoint_format).launch(save_step, 1)
    shutil.move("run", "original")
    found = []
    while True:
        shutil.rmtree("run", ignore_errors=True)
        if overwrite:
            shutil.copytree("original", "run")
        process = get_context("fork").Process(target=save_and_die, args=(checkpoint_format, 3 * len(found)))
        process.start()
        process.join()
        saved = contents("run/last.ckpt") if Path("run/last.ckpt").exists() else None
        assert saved is None or saved["state_dict"]["weight"].eq(saved["step"]).all()
        found.append(saved and saved["step"])
        if process.exitcode != -signal.SIGKILL:
            return found
        connect(checkpoint_format=checkpoint_format).launch(save_step, 3)
        assert os.listdir("run") == ["last.ckpt"]
        assert len(list(Path("run").glob("last.ckpt/save-*"))) <= 1


@pytest.mark.parametrize(("checkpoint_format", "overwrite"), [("single", True), ("sharded", True), ("sharded", False)])
def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(checkpoint_format, overwrite):
    found = connect(launcher="spawn").launch(kill_at_every_moment, checkpoint_format, overwrite)
    old = found.count(1 if overwrite else None)
    assert old >= 4
    assert set(found[old:]) == {2}


def truncate(path, fraction):
    os.truncate(path, int(Path(path).stat().st_size * fraction))


def make_bad_checkpoints():
    """Returns what the error must say, by path."""
    fit("auto", 1, "single", None, "good.ckpt", 1)
    fit("auto", 1, "sharded", None, "parts.ckpt", 1)
    fit("auto", 1, "single", None, "wider.ckpt", 1, Module(width=8))
    fit("auto", 1, "sharded", None, "wider_parts.ckpt", 1, Module(width=8))
    good = contents("good.ckpt")
    truncate(shutil.copy("good.ckpt", "truncated.ckpt"), 0.5)
    Path("empty.ckpt").touch()
    Path("page.ckpt").write_text("<html>Not found</html>")
    with zipfile.ZipFile("archive.ckpt", "w") as archive:
        archive.writestr("notes.txt", "hello")
    torch.save([1, 2], "list.ckpt")
    torch.save(good["state_dict"], "bare.ckpt")
    torch.save(good | {"state_dict": nn.Linear(2, 2).state_dict()}, "other.ckpt")
    torch.save(good | {"rankwise": {"version": 3}}, "newer.ckpt")
    groups = [{"lr": 0.1, "momentum": 0.9, "params": g["params"]} for g in good["optimizer_states"][0]["param_groups"]]
    torch.save(good | {"optimizer_states": [{"state": {}, "param_groups": groups}]}, "sgd.ckpt")
    torch.save(good | {"optimizer_states": [{"state": {}, "param_groups": groups[:1]}]}, "one_group.ckpt")
    for name in ("short_part", "lost_part", "no_index", "short_index", "odd_index", "newer_parts"):
        shutil.copytree("parts.ckpt", name)
    truncate(next(Path("short_part").rglob("*.distcp")), 0.9)
    next(Path("lost_part").rglob("*.distcp")).unlink()
    Path("no_index/.metadata").unlink()
    truncate("short_index/.metadata", 0.5)
    Path("odd_index/.metadata").write_bytes(pickle.dumps(Path("anything")))
    Path("newer_parts/rankwise.json").write_text(json.dumps({"version": 3}))
    for file in ("zero/latest", "fsdp/meta.pt", "folder/last.ckpt"):
        Path(file).parent.mkdir()
        Path(file).touch()
    return {
        "absent.ckpt": "no such file",
        "truncated.ckpt": "the file is truncated",
        "empty.ckpt": "the file is empty",
        "page.ckpt": "it starts with b'<html>",
        "archive.ckpt": "a zip archive that torch.save did not write",
        "list.ckpt": "it holds a list",
        "bare.ckpt": "not a Lightning or rankwise checkpoint",
        "other.ckpt": "2 not in the model: weight, bias",
        "wider.ckpt": "net.first.weight ([8, 5] saved, [7, 5] here)",
        "wider_parts.ckpt": "net.first.weight ([8, 5] saved, [7, 5] here)",
        "newer.ckpt": "format version 3, and this release reads up to version 2",
        "newer_parts": "format version 3, and this release reads up to version 2",
        "sgd.ckpt": "another kind of optimizer",
        "one_group.ckpt": "groups of [3] parameters, and this one of [3, 4]",
        "short_part": ".distcp is truncated",
        "lost_part": ".distcp is missing",
        "no_index": "it has no .metadata",
        "short_index": ".metadata is truncated or damaged",
        "odd_index": "it refers to pathlib",
        "zero": "convert_zero_checkpoint_to_fp32_state_dict",
        "fsdp": "python -m lightning.pytorch.utilities.consolidate_checkpoint",
        "folder": "Did you mean",
    }


def load_each(strategy, paths):
    model, optimizer = strategy.setup(Module, make_optimizer)
    messages = {path: message_of(lambda p=path: strategy.load(p, model=model, optimizer=optimizer)) for path in paths}
    torch.testing.assert_close(dict(model.state_dict()), dict(Module().state_dict()), atol=0, rtol=0)
    return strategy.gather_objects(messages)


def test_a_bad_checkpoint_is_named_with_its_cause_and_changes_nothing():
    causes = make_bad_checkpoints()
    by_trainer = {
        path: message_of(lambda path=path: trainer(max_steps=2).fit(Module(), loader(), ckpt_path=path))
        for path in causes
    }
    by_rank = [*connect("ddp", 2).launch(load_each, list(causes)), *connect("fsdp", 2).launch(load_each, list(causes))]
    for messages in (by_trainer, *by_rank):
        for path, cause in causes.items():
            assert f"Could not load the checkpoint {path!r}: " in messages[path]
            assert cause in messages[path]


def test_a_missing_checkpoint_is_still_a_file_not_found_error():
    with pytest.raises(FileNotFoundError, match=r"absent\.ckpt"):
        trainer(max_steps=1).fit(Module(), loader(), ckpt_path="absent.ckpt")


def use_storage_of_ones_own(strategy):
    Path(f"node{strategy.rank}").mkdir(exist_ok=True)
    os.chdir(f"node{strategy.rank}")
    model, _ = strategy.setup(Module)
    calls = (lambda: strategy.load("last.ckpt", model=model), lambda: strategy.save("new.ckpt", model=model))
    return strategy.gather_objects([message_of(call) for call in calls])


def test_ranks_that_share_no_storage_all_hear_of_it():
    connect().launch(plain_loop, None, "node0/last.ckpt", 1)
    first, second = connect("ddp", 2, "sharded").launch(use_storage_of_ones_own)
    assert first == second
    assert "'last.ckpt' on rank 1: there is no such file" in first[0]
    assert "'new.ckpt' on rank 1: this rank does not see the directory" in first[1]
    assert os.listdir("node0") == ["last.ckpt"]


@both_formats
def test_saving_never_replaces_somebody_elses_directory(checkpoint_format):
    Path("data").mkdir()
    Path("data/rows.csv").write_text("1")
    with pytest.raises(CheckpointError, match=r"'data'.*would delete what it holds"):
        connect(checkpoint_format=checkpoint_format).launch(plain_loop, None, "data", 1)
    assert os.listdir("data") == ["rows.csv"]


@both_formats
def test_a_value_that_does_not_pickle_fails_the_save(checkpoint_format):
    with pytest.raises(CheckpointError, match=r"'last.ckpt'.*pickle"):
        connect(checkpoint_format=checkpoint_format).launch(lambda s: s.save("last.ckpt", lock=threading.Lock()))
    assert os.listdir() == []
