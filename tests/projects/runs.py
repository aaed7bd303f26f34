"""Running a library's whole job on stock Lightning, and again after ``register()``.

A job is a top-level function of ``Ranks``. It returns a dict of tensors, arrays and numbers, and divides its batch size
by ``ranks.count``. Each run is a fork in a folder of its own, so that the library is imported only once.
"""

import contextlib
import functools
import importlib
import multiprocessing
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import rankwise
from rankwise.lightning import register, registration

for module in ("torch._dynamo", "rankwise.lightning.connector", "rankwise.strategies.fsdp.strategy"):
    importlib.import_module(module)
torch.set_num_threads(1)  # a fork cannot use its parent's OpenMP threads

each_strategy = pytest.mark.parametrize("strategy", ["ddp", "fsdp"])


def _alone(value):
    return [value]


class Ranks(NamedTuple):
    count: int = 1
    index: int = 0
    gather: Callable = _alone

    def wait(self):
        self.gather(None)


def assert_as_stock(job):
    """On one device, bit for bit."""
    torch.testing.assert_close(_forked(job, {}), _on_stock(job), rtol=0, atol=0)


def assert_as_one_process(job, strategy, tolerance=1e-5, **options):
    """Both of two ranks, up to rounding, against stock Lightning on one device."""
    for result in on_two_ranks(job, strategy, **options):
        torch.testing.assert_close(result, _on_stock(job), rtol=tolerance, atol=tolerance)


def on_two_ranks(job, strategy, **options):
    """What ``job`` returns on each. As under the default launcher, both run all of it."""
    place = {"accelerator": "cpu", "devices": 2, "timeout": 30}
    barrier = multiprocessing.get_context("fork").Barrier(2, timeout=30)

    def gather(rank, value):  # through files, since a library may have destroyed the process group
        Path(f"gathered-{rank}").write_bytes(pickle.dumps(value))
        barrier.wait()
        values = [pickle.loads(Path(f"gathered-{each}").read_bytes()) for each in range(2)]
        barrier.wait()
        return values

    def on_rank(launched):
        ranks = Ranks(2, launched.rank, functools.partial(gather, launched.rank))
        return ranks.gather(_run(job, ranks, {"strategy": strategy, **place, **options}))

    with _new_folder():
        return [pickle.loads(result) for result in rankwise.connect(launcher="fork", **place).launch(on_rank)]


@functools.cache
def _on_stock(job):
    return _forked(job, None)


def _forked(job, options):
    with _new_folder(), ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pickle.loads(pool.submit(_run, job, Ranks(), options).result())


def _run(job, ranks, options):
    if options is not None:
        register(**options)
    result = job(ranks)
    assert registration.was_used() == (options is not None)
    assert "ray" not in sys.modules or not sys.modules["ray"].is_initialized()
    return pickle.dumps(result)  # multiprocessing would leave the tensors in this process's shared memory


@contextlib.contextmanager
def _new_folder():
    before = os.getcwd()
    os.chdir(tempfile.mkdtemp(dir=before))
    try:
        yield
    finally:
        os.chdir(before)
