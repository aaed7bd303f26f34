"""The loggers of Weights & Biases, MLflow and Comet in their offline modes, beside stock Lightning.

Install wandb, mlflow-skinny and comet_ml, and run this where nothing outside can be reached:
python tests/loopback.py python -m pytest -m optional tests/lightning/test_service_loggers.py
"""

import json
import os
import socket
from pathlib import Path

import pytest
import torch
from lightning.pytorch import loggers

import rankwise
from rankwise.launchers.spawn import preload
from tests.flags import QUIET
from tests.lightning.projects import Model, loader, on_two_ranks, stock_trainer

pytestmark = pytest.mark.optional
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "COMET_ERROR_TRACKING_ENABLE": "false",
}


class Notes:
    """Keeps what the service's client has accepted, since two of them store it in formats of their own."""

    @rankwise.rank_zero_only
    def log_metrics(self, metrics, step=None):
        super().log_metrics(metrics, step)
        with Path(self.folder, f"{type(self).__name__}.jsonl").open("a") as notes:
            print(json.dumps({"step": step, **metrics}), file=notes)


class Wandb(Notes, loggers.WandbLogger):
    pass


class MLFlow(Notes, loggers.MLFlowLogger):
    pass


class Comet(Notes, loggers.CometLogger):
    pass


def fit(folder, placement):
    import wandb

    folder.mkdir(exist_ok=True)
    three = [
        Wandb(save_dir=folder, offline=True),
        MLFlow(tracking_uri=f"file:{folder}/mlruns"),
        Comet(online=False, offline_directory=str(folder)),
    ]
    for logger in three:
        logger.folder = folder
    flags = QUIET | {"logger": three, "max_epochs": 1, "log_every_n_steps": 1, "accelerator": "cpu"}
    trainer = stock_trainer(**flags) if placement is None else rankwise.Trainer(**flags, **placement)
    trainer.fit(Model(), loader(trainer.world_size), loader(trainer.world_size, rows=13))
    wandb.finish()


def left_in(folder):
    notes = {path.name: [json.loads(line) for line in path.read_text().splitlines()] for path in folder.glob("*.jsonl")}
    (stored,) = folder.glob("mlruns/*/*/metrics/train_loss_step")
    return notes | {
        "MLflow's file": [float(line.split()[1]) for line in stored.read_text().splitlines()],
        "wandb's runs": len(list(folder.glob("wandb/offline-run-*"))),
    }


def test_they_log_one_run_with_the_values_of_one_device(tmp_path):
    if [name for _, name in socket.if_nameindex() if name != "lo"]:
        pytest.skip("needs a network namespace with only lo")
    os.environ.update(OFFLINE, HOME=str(tmp_path))
    for package in ("comet_ml", "mlflow", "wandb"):
        preload(pytest.importorskip(package).__name__)
    two = {"devices": 2, "timeout": 60}

    on_two_ranks(fit, tmp_path / "ddp", two | {"strategy": "ddp"})
    on_two_ranks(fit, tmp_path / "fsdp", two | {"strategy": "fsdp"})
    fit(tmp_path / "stock", None)
    fit(tmp_path / "one", {"devices": 1})
    fit(tmp_path / "spawn", two | {"strategy": "ddp_spawn"})

    expected = left_in(tmp_path / "stock")
    assert len(expected) == 5 and expected["wandb's runs"] == 1
    for name in ("one", "ddp", "spawn", "fsdp"):
        torch.testing.assert_close(left_in(tmp_path / name), expected, rtol=0, atol=1e-5)
