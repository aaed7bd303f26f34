"""Keeping a script away from the user's files, checkpoints and loggers."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from rankwise.lightning.bridge import Bridge
from rankwise.lightning.internals.namespace import NAMESPACES
from rankwise.strategies import Strategy
from rankwise.verify.overlay import Overlay
from rankwise.verify.patching import around, on_import

_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")
_OFFLINE = {"WANDB_MODE": "disabled", "NEPTUNE_MODE": "debug", "COMET_START_ONLINE": "0", "CLEARML_OFFLINE_MODE": "1"}


def isolate(scratch: Path, own: Path) -> None:
    """``own`` takes what this run writes. It lies in ``scratch``, which is deleted afterwards."""
    (temporary := own / "tmp").mkdir(exist_ok=True)
    tempfile.tempdir = os.environ["TMPDIR"] = str(temporary)
    os.environ.update(_OFFLINE, MLFLOW_TRACKING_URI=f"sqlite:///{own / 'mlflow.db'}")
    for namespace in NAMESPACES:
        on_import(f"{namespace.name}.trainer.trainer", partial(_replace_loggers, namespace.name, str(own)))
    for owner, name in ((Bridge, "save_checkpoint"), (Bridge, "remove_checkpoint"), (Strategy, "save")):
        around(owner, name, lambda *args, **kwargs: None)  # their paths may be URLs
    caches = [os.path.expanduser("~/.cache"), *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
    shared = [folder for folder in caches if not Path.cwd().is_relative_to(os.path.abspath(folder))]  # downloads stay
    Overlay(own / "files", ["/dev", "/proc", str(scratch), *shared]).install()


def _replace_loggers(namespace: str, folder: str, trainer_module: ModuleType) -> None:
    def set_loggers(trainer: object, loggers: list[object] | None) -> None:
        dummy: Any = sys.modules[f"{namespace}.loggers.logger"].DummyLogger  # which takes any call
        silent = type(dummy.__name__, (dummy,), dict.fromkeys(("log_dir", "save_dir", "root_dir"), folder))
        stock.fset(trainer, [silent() for _ in loggers or ()])

    stock = trainer_module.Trainer.loggers
    trainer_module.Trainer.loggers = stock.setter(set_loggers)
