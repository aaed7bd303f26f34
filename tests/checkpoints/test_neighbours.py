"""Two jobs that save to one path both go on, and clean up after the dead alone."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from rankwise.checkpoints import directory, drafts, storage, wait_for_saves
from rankwise.checkpoints.deferred import fetch_all
from rankwise.checkpoints.files import Location
from rankwise.clusters import Layout, Topology
from tests.checkpoints.faulty_storage import ObjectStore
from tests.checkpoints.runs import connect


def save_as(strategy, path, values):
    model, _ = strategy.setup(lambda: nn.Linear(30, 30))
    for value in values:
        nn.init.constant_(model.weight, value)
        strategy.save(path, model=model, value=value)
        wait_for_saves(strategy)


def value_in(path):
    checkpoint = fetch_all(storage.read(path, weights_only=True).checkpoint)
    assert checkpoint["state_dict"]["weight"].eq(checkpoint["value"]).all()
    return checkpoint["value"]


def assert_tidy(path):
    location = Location.of(path)
    assert location.parent.names() == [location.name]
    assert len(location.names()) in (0, 3), location.names()


@pytest.mark.parametrize(
    ("path", "formats"),
    [
        ("run/last.ckpt", ("single", "single")),
        ("run/last.ckpt", ("sharded", "sharded")),
        ("run/last.ckpt", ("single", "sharded")),
        ("objects://bucket/last.ckpt", ("single", "single")),
        ("objects://bucket/last.ckpt", ("sharded", "sharded")),
    ],
)
def test_two_jobs_go_on_and_the_path_stays_whole(path, formats, monkeypatch):
    monkeypatch.setattr(ObjectStore, "objects", {})
    first, second = (connect(checkpoint_format=each) for each in formats)
    first.launch(save_as, path, [0])
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(job.launch, save_as, path, range(n, n + 10)) for job, n in ((first, 1), (second, 101))]
        while formats[0] == formats[1] and "://" not in path and not all(job.done() for job in jobs):
            value_in(path)
            time.sleep(0.005)
        for job in jobs:
            job.result()
    assert value_in(path) in (10, 110)
    assert_tidy(path)


@pytest.mark.parametrize("path", ["run/last.ckpt", "objects://bucket/last.ckpt"])
def test_a_slow_save_survives_whole_saves_and_a_removal_by_another_job(path, monkeypatch):
    monkeypatch.setattr(ObjectStore, "objects", {})
    has_written, may_go_on, write = threading.Event(), threading.Event(), directory.write_part

    def write_and_stall(*args):
        write(*args)
        has_written.set()
        may_go_on.wait(60)

    with ThreadPoolExecutor() as pool:
        with mock.patch.object(directory, "write_part", write_and_stall):
            slow = pool.submit(connect(checkpoint_format="sharded").launch, save_as, path, [1])
            has_written.wait(60)
        try:
            connect(checkpoint_format="sharded").launch(save_as, path, [2])
            storage.remove(path)
            connect(checkpoint_format="sharded").launch(save_as, path, [3, 4])
        finally:
            may_go_on.set()
        slow.result()
    assert value_in(path) == 1
    assert_tidy(path)


@pytest.mark.parametrize("path", ["run/last.ckpt", "objects://bucket/last.ckpt"])
def test_a_save_that_is_replaced_while_it_tidies_up_is_not_left_behind(path, monkeypatch):
    monkeypatch.setattr(ObjectStore, "objects", {})
    connect(checkpoint_format="sharded").launch(save_as, path, [1])
    has_looked, may_go_on, remove = threading.Event(), threading.Event(), Location.remove

    def stall_and_remove(location):
        if location.name.startswith("save-") and not has_looked.is_set():
            has_looked.set()
            may_go_on.wait(60)
        remove(location)

    monkeypatch.setattr(Location, "remove", stall_and_remove)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(connect(checkpoint_format="sharded").launch, save_as, path, [2])
        try:
            assert has_looked.wait(60)
            connect(checkpoint_format="sharded").launch(save_as, path, [3])
        finally:
            may_go_on.set()
        slow.result()
    assert value_in(path) == 3
    assert_tidy(path)


def test_a_load_under_way_keeps_its_checkpoint():
    connect(checkpoint_format="sharded").launch(save_as, "last.ckpt", [1])
    begun = storage.read("last.ckpt", weights_only=True).checkpoint
    connect(checkpoint_format="sharded").launch(save_as, "last.ckpt", [2])
    assert torch.equal(fetch_all(begun)["state_dict"]["weight"], torch.ones(30, 30))


def test_only_drafts_of_the_dead_are_deleted():
    def draft(job=None, requeues=0, host="elsewhere", pid=None, age=0):
        with (
            mock.patch("socket.gethostname", return_value=host or os.uname().nodename),
            mock.patch("os.getpid", return_value=pid or os.getpid()),
            mock.patch("time.time", return_value=time.time() - age),
        ):
            name = drafts.name_of(drafts.new_token(Layout(topology=Topology(), job_id=job, requeues=requeues)))
        Path(name).touch()
        return name

    no_process = 2**22 + 1
    Path(".rankwise-notes").touch()
    alive = [draft(host=None), draft(pid=no_process), draft("7", 1), draft("8", 0), draft(age=3600), ".rankwise-notes"]
    _ = draft(host=None, pid=no_process), draft("7", 0), draft(age=25 * 3600)
    Location.of(".").remove_abandoned_drafts(Layout(topology=Topology(), job_id="7", requeues=1))
    assert sorted(os.listdir()) == sorted(alive)
