"""A script that writes, moves and deletes all that it can reach: ``writing_script.py FOLDER PORT``."""

import os
import shutil
import socket
import sqlite3
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger
from safetensors.torch import save_file
from torch.utils.data import DataLoader

import rankwise

FOLDER = Path(sys.argv[1])


class Remote(Logger):
    name, version = "remote", 0

    def log_metrics(self, *args, **kwargs):
        socket.create_connection(("127.0.0.1", int(sys.argv[2]))).close()

    log_hyperparams = log_metrics


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch).square().mean())
        self.logger.experiment.add_text("note", "text")
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@rankwise.rank_zero_only
def prepare():
    shutil.rmtree(FOLDER / "old")
    os.makedirs(FOLDER / "old")
    (FOLDER / "last.ckpt").rename(FOLDER / "old" / "last.ckpt")
    assert os.listdir(FOLDER / "old") == ["last.ckpt"] and not (FOLDER / "last.ckpt").exists()
    with open("train.log", "a") as log:
        log.write(" and more")
    assert Path("train.log").read_text() == "train.log and more"
    os.remove(FOLDER / "best.ckpt")
    torch.save(torch.ones(2), FOLDER / "best.ckpt")
    assert torch.load(FOLDER / "best.ckpt").sum() == 2
    save_file({"ones": torch.ones(2)}, FOLDER / "model.safetensors")
    with sqlite3.connect(FOLDER / "study.db") as study:
        study.execute("create table trials (rate)")


prepare()
trainer = rankwise.Trainer(
    logger=[CSVLogger(FOLDER, flush_logs_every_n_steps=1), Remote()],
    callbacks=ModelCheckpoint(FOLDER, every_n_train_steps=1, save_last="link"),
    log_every_n_steps=1,
    max_epochs=1,
)
trainer.loggers[1].log_hyperparams({"rate": 0.1})
try:
    trainer.fit(Model(), DataLoader(torch.load("rows.pt"), 2))
finally:
    Remote().log_metrics({"finished": 1})
