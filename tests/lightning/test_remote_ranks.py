"""A Trainer whose rank starts on another machine: one with its own disk, environment and torch settings."""

import os
import pickle
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch

import rankwise
from rankwise.clusters import Layout, Topology
from rankwise.collectives.rendezvous import Rendezvous
from rankwise.containers import tensors_in
from rankwise.registry import LAUNCHERS
from tests.flags import QUIET
from tests.lightning.projects import Model, assert_same_weights, loader, stock_trainer


class Elsewhere(rankwise.Launcher):
    remote = True

    def launch(self, plan, work):
        with pytest.MonkeyPatch.context() as machine:
            machine.chdir("other_disk")
            machine.delenv("PL_GLOBAL_SEED")
            machine.setattr(torch.backends.cudnn, "benchmark", False)
            torch.manual_seed(999)
            alone = Topology(rank=0, world_size=1, local_rank=0, local_size=1, node_rank=0, num_nodes=1)
            result = pickle.loads(pickle.dumps(work))(Rendezvous(Layout(topology=alone)))
        assert all(tensor.is_cpu for tensor in tensors_in(result))  # the caller may have no other device
        return pickle.loads(pickle.dumps(result))


class Noting(Model):
    def on_train_epoch_end(self):
        self.log("benchmark", float(torch.backends.cudnn.benchmark))


def check_remote_fit(accelerator):
    Path("other_disk/logs/lightning_logs/version_4").mkdir(parents=True)
    flags = {"accelerator": accelerator, "devices": 1, "max_epochs": 2, "benchmark": True, "num_sanity_val_steps": 0}
    expected, model, stopping = Noting(dropout=0.5), Noting(dropout=0.5), pl.callbacks.EarlyStopping("train_loss_epoch")
    rankwise.register_launcher("elsewhere", Elsewhere)
    try:
        with torch.backends.cudnn.flags(enabled=True):
            pl.seed_everything(3)
            stock_trainer(**flags).fit(expected, loader())
            pl.seed_everything(3)
            flags |= QUIET | {"logger": pl.loggers.CSVLogger("logs"), "callbacks": [stopping]}
            trainer = rankwise.Trainer(launcher="elsewhere", **flags)
            trainer.fit(model, loader())
    finally:
        LAUNCHERS.unregister("elsewhere")
    assert_same_weights(model, expected)
    assert (trainer.global_step, trainer.callback_metrics["benchmark"], trainer.logger.version) == (8, 1, 5)
    assert stopping.best_score.isfinite()
    assert os.listdir() == ["other_disk"]


def test_the_rank_gets_the_seed_and_flags_and_numbers_the_logs_on_its_own_disk():
    check_remote_fit("cpu")
