"""The regression as a LightningModule that notes its steps, and can wait at one for the test to do something."""

import os
import time
from pathlib import Path

import lightning

import rankwise
from tests.flags import SILENT
from tests.ray import problem

QUIET = SILENT | {"num_sanity_val_steps": 0}


class Task(lightning.LightningModule):
    last_noted = None

    def __init__(self, folder=None, pause_at=None):
        super().__init__()
        self.net, self.folder, self.pause_at, self.lr = problem.Net(), folder and Path(folder), pause_at, 0.1

    def forward(self, inputs):
        return self.net(inputs)

    def train_dataloader(self):
        return problem.train_loader(4)

    def training_step(self, batch):
        if self.folder and self.global_rank == 0 and self.global_step != self.last_noted:
            self.last_noted = self.global_step
            problem.note(self.folder / "steps", self.global_step, self.trainer.world_size)
        if self.global_step == self.pause_at and not (self.folder / "go").exists():
            self.pause()
        return problem.loss_of(self, batch)

    def pause(self):
        self.trainer.strategy.barrier()
        problem.note(self.folder / f"paused-{self.global_rank}", os.getpid())
        while not (self.folder / "go").exists():
            time.sleep(0.05)

    def validation_step(self, batch):
        self.log("val_loss", problem.loss_of(self, batch), sync_dist=True, batch_size=len(batch[0]))

    def test_step(self, batch):
        self.log("test_loss", problem.loss_of(self, batch), sync_dist=True)

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = problem.make_optimizer(self)
        return [optimizer], [{"scheduler": problem.make_scheduler(optimizer), "interval": "step"}]


def trainer(**flags):
    defaults = {"max_epochs": problem.EPOCHS, "global_batch_size": problem.GLOBAL_BATCH, "enable_checkpointing": False}
    return rankwise.Trainer(**QUIET | defaults | flags)


def saving_every(steps, folder):
    checkpoint = lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=steps)
    return {"callbacks": [checkpoint], "enable_checkpointing": True, "default_root_dir": folder}
