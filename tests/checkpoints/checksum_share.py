"""The checksums' share of ``strategy.load``, from the page cache, where it is largest.

    python -m tests.checkpoints.checksum_share [MILLIONS_OF_PARAMETERS]

The time inside the hash functions, and in parsing a single file's table of contents, is divided by that of the load.
Both are the thread's CPU time, so that other work on the machine counts less. The median of five loads is printed.
"""

import logging
import statistics
import sys
import tempfile
import time
import zlib
from types import SimpleNamespace
from unittest import mock

import torch
import xxhash
from torch import nn

from rankwise.checkpoints import archive, directory_reader, single, storage, wait_for_saves
from tests.checkpoints.runs import FORMATS, connect

spent = [0.0]


def timed(call):
    def run(*args):
        start = time.thread_time()
        result = call(*args)
        spent[0] += time.thread_time() - start
        return result

    return run


def timed_hash():
    digest = xxhash.xxh3_64()
    return SimpleNamespace(update=timed(digest.update), intdigest=digest.intdigest, hexdigest=digest.hexdigest)


def measure(strategy, path, layers, label):
    model, optimizer = strategy.setup(
        lambda: nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers))),
        lambda net: torch.optim.AdamW(net.parameters()),
    )
    strategy.backward(model(torch.ones(1, 1024)).sum())
    strategy.step(optimizer)
    strategy.save(path, model=model, optimizer=optimizer)
    wait_for_saves(strategy)
    if label == "stock":
        torch.save(storage.read(path, weights_only=True).checkpoint, path)
    samples = []
    with (
        mock.patch.multiple(
            archive, xxh3_64=timed_hash, zlib=SimpleNamespace(crc32=timed(zlib.crc32), error=zlib.error)
        ),
        mock.patch.object(directory_reader, "xxh3_64", timed_hash),
        mock.patch.object(single, "_records_of", timed(single._records_of)),
    ):
        for _ in range(5):
            spent[0], start = 0.0, time.thread_time()
            strategy.load(path, model=model, optimizer=optimizer)
            samples.append((time.thread_time() - start, spent[0]))
    seconds, share = statistics.median(each[0] for each in samples), statistics.median(b / a for a, b in samples)
    print(f"{label}: {seconds:.2f} s a load, {share:.1%} of it for checksums")


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    for name in (*FORMATS, "stock"):
        with tempfile.TemporaryDirectory() as folder:
            job = connect(checkpoint_format="sharded" if name == "sharded" else "single")
            job.launch(measure, f"{folder}/last.ckpt", int(sys.argv[1]) if sys.argv[1:] else 50, name)
