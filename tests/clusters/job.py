"""A small training job that writes down what each rank did, and in which things can be made to happen.

As a program: python -m tests.clusters.job JSON, where JSON holds the arguments of ``fit``.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rankwise

ROWS, BATCH, EPOCHS = 40, 4, 2
EVERY_ROW = sorted(list(range(ROWS)) * EPOCHS)
TWO_RANKS = {"devices": 2, "launcher": "spawn"}


def rows(count=ROWS):
    inputs = torch.randn(count, 5, generator=torch.Generator().manual_seed(1))
    return TensorDataset(torch.arange(count), inputs, inputs.sum(1, keepdim=True).tanh())


def note(name, rank, *values):
    with open(f"{name}.{rank}.txt", "a") as file:
        file.writelines(f"{value}\n" for value in values)


def noted(name, folder="."):
    """The numbers that each rank has written down, in rank order."""
    return [[int(line) for line in path.read_text().split()] for path in sorted(Path(folder).glob(f"{name}.*.txt"))]


def trained_rows(folder="."):
    return sorted(row for of_rank in noted("rows", folder) for row in of_rank)


def weights(folder="."):
    return torch.load(Path(folder, "weights.pt"))


def assert_bit_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Dropout(0.3), nn.Linear(7, 1))

    def loss(self, batch, name):
        ids, inputs, targets = batch
        note(name, self.global_rank, *ids.tolist())
        return (self.layers(inputs) - targets).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch, "rows")

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self.loss(batch, "evaluated"), sync_dist=True, batch_size=len(batch[0]))

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch, batch_idx):
        return self.loss(batch, "evaluated").expand(len(batch[0]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Event(pl.Callback):
    """Once in a folder, at the ``call``-th call of a hook on one rank: a signal's name, "stop" or "wait".

    "wait" creates the file ``waiting``, and goes on when a signal has come from outside.
    """

    def __init__(self, what, call=3, rank=0, hook="on_train_batch_start", to_workers=False):
        self.what, self.call, self.rank, self.hook, self.to_workers = what, call, rank, hook, to_workers
        self.calls = 0

    @property
    def state_key(self):
        return f"{self.what}-{self.call}-{self.rank}-{self.hook}"

    def __getattribute__(self, name):
        is_my_hook = name == super().__getattribute__("__dict__").get("hook")
        return self.count if is_my_hook else super().__getattribute__(name)

    def count(self, trainer, *_, **__):
        self.calls += 1
        happened = Path(f"{self.state_key}.happened")
        if (self.calls, trainer.global_rank) == (self.call, self.rank) and not happened.exists():
            happened.touch()
            self.happen(trainer)

    def happen(self, trainer):
        if self.what == "stop":
            trainer.should_stop = True
        elif self.what == "wait":
            Path("waiting").touch()
            wait_until(lambda: trainer.strategy.core.context.control.requested)
        else:
            workers = [worker.pid for worker in multiprocessing.active_children()] if self.to_workers else []
            assert workers or not self.to_workers
            signal_from_outside(signal.Signals[self.what], *workers)
            signal.raise_signal(signal.Signals[self.what])


def signal_from_outside(number, *pids):
    """Loader workers tell their own parent's signals from anyone else's."""
    for pid in pids:
        os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", f"kill -{number.value} {pid}"], {}), 0)


def wait_until(condition, seconds=90, every=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(every)
    return result


def make_trainer(*callbacks, **flags):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "num_sanity_val_steps": 0}
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks)
    defaults = {"accelerator": "cpu", "max_epochs": EPOCHS, "timeout": 90, "enable_checkpointing": saves}
    return rankwise.Trainer(callbacks=list(callbacks), **quiet | defaults | flags)


def fit(*callbacks, event=None, save_every=None, workers=0, validate=False, ckpt_path=None, seed=0, **flags):
    callbacks = [*callbacks, Event(**event)] if event else list(callbacks)
    if save_every:
        callbacks.append(pl.callbacks.ModelCheckpoint("saved", every_n_train_steps=save_every))
    torch.manual_seed(seed)
    model, trainer = Model(), make_trainer(*callbacks, **flags)
    training = DataLoader(rows(), BATCH, shuffle=True, num_workers=workers)
    trainer.fit(model, training, DataLoader(rows(24), BATCH) if validate else None, ckpt_path=ckpt_path)
    if trainer.is_global_zero:
        torch.save(model.state_dict(), "weights.pt")
    return trainer


def elsewhere(function, *args, **kwargs):
    """Run in the folder ``unbroken``."""
    Path("unbroken").mkdir()
    os.chdir("unbroken")
    try:
        return function(*args, **kwargs)
    finally:
        os.chdir("..")


if __name__ == "__main__":
    fit(**json.loads(sys.argv[1]))
