"""A training loop in which one rank fails. As a script: faulty.py FAULT RANK."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

import rankwise


def train_step(strategy, model, optimizer):
    strategy.backward(model(torch.ones(2, 8)).sum())
    strategy.step(optimizer)


def nap():
    time.sleep(600)


def commit(strategy, fault):
    Path("fault").touch()
    if fault == "raise":
        raise ValueError("bad batch")
    if fault == "lone":
        strategy.all_gather(torch.ones(3))
    elif fault == "sleep":
        nap()
    else:
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[fault])


def impatiently(strategy, function, report_after=0.5):
    """Shorten the limits only now, since starting up may take any time on a busy machine."""
    strategy.barrier()
    same_ranks = {"devices": strategy.topology.local_size, "num_nodes": strategy.topology.num_nodes}
    inner = rankwise.connect(strategy="ddp", **same_ranks, timeout=2, report_after=report_after)
    return inner.launch(lambda _: function())


def train(strategy, fault, culprit):
    Path(f"{os.getpid()}.pid").touch()
    model, optimizer = strategy.setup(lambda: torch.nn.Linear(8, 8), lambda net: torch.optim.SGD(net.parameters(), 0.1))
    train_step(strategy, model, optimizer)

    def go_on():
        if strategy.rank == culprit:
            commit(strategy, fault)
        train_step(strategy, model, optimizer)

    impatiently(strategy, go_on) if fault in ("stop", "sleep") else go_on()


if __name__ == "__main__":
    rankwise.connect(strategy="ddp", devices=2, report_after=1).launch(train, sys.argv[1], int(sys.argv[2]))
