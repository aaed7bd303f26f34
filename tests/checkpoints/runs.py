"""Short ways to start a run and to read what it saved."""

from pathlib import Path

import lightning.pytorch as pl
import torch

import rankwise
from rankwise.checkpoints.consolidating import consolidate
from tests.checkpoints.problem import Module, loader
from tests.flags import ON_CPU

FORMATS = ("single", "sharded")


def placement(strategy, devices):
    return {"strategy": strategy, "devices": devices} | ({} if strategy == "auto" else {"launcher": "spawn"})


def connect(strategy="auto", devices=1, checkpoint_format="single", **flags):
    flags = placement(strategy, devices) | flags
    return rankwise.connect(accelerator="cpu", checkpoint_format=checkpoint_format, timeout=60, **flags)


def trainer(strategy="auto", devices=1, checkpoint_format="single", **flags):
    flags = ON_CPU | placement(strategy, devices) | flags
    return rankwise.Trainer(checkpoint_format=checkpoint_format, timeout=60, **flags)


class SaveAt(pl.Callback):
    def __init__(self, step, path):
        self.step, self.path = step, path

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.save_checkpoint(self.path)


def fit(strategy, devices, checkpoint_format, source, target, until, module=None, **flags):
    """Resume from ``source``, train up to step ``until``, and save to ``target``."""
    fitter = trainer(strategy, devices, checkpoint_format, max_steps=until, callbacks=[SaveAt(until, target)], **flags)
    fitter.fit(module or Module(), loader(fitter.strategy.core.data_replica[1]), ckpt_path=source)
    return fitter


def contents(path):
    if Path(path).is_dir():
        consolidate(path, "consolidated.pt")
        path = "consolidated.pt"
    return torch.load(path, weights_only=True)


def message_of(call):
    try:
        call()
    except rankwise.CheckpointError as error:
        return str(error)
    return "no error"


def flip_a_bit(path, tensor):
    """In the stored values of ``tensor``. Returns the file that holds them."""
    values = tensor.numpy().tobytes()
    file = next(file for file in (*Path(path).rglob("*.distcp"), Path(path)) if values in file.read_bytes())
    content = bytearray(file.read_bytes())
    content[content.index(values) + len(values) // 2] ^= 1
    file.write_bytes(content)
    return file
