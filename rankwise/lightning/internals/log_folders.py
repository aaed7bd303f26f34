"""One log folder for a Trainer whose ranks are new processes at every call."""

import csv

from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.stock_types import CSVLogger, TensorBoardLogger, Trainer

_HAS_RUN = "_rankwise_has_run"  # on the logger, which travels to the next ranks


def versions(trainer: Trainer, namespace: Namespace) -> list[int | str]:
    """Asking fixes them. Asked only after a failure, the caller's logger would name the next, empty folder."""
    return [logger.version for logger in _numbered(trainer, namespace)]


def take_versions(trainer: Trainer, namespace: Namespace, of_the_ranks: list[int | str]) -> None:
    for logger, version in zip(_numbered(trainer, namespace), of_the_ranks, strict=False):
        logger._version = version


def go_on_from_ranks(trainer: Trainer, namespace: Namespace) -> None:
    """In the caller. A ``CSVLogger`` that opens a folder deletes its ``metrics.csv``, here or in the next ranks."""
    for logger in _csv_loggers(trainer, namespace):
        if logger._experiment is not None:
            logger._experiment.metrics.clear()  # the ranks have written those that were waiting
        if logger._version is not None:
            vars(logger)[_HAS_RUN] = True
            if logger._fs.exists(logger.log_dir):  # or it is on another machine
                _append_from_now_on(logger, namespace)


def go_on_from_caller(trainer: Trainer, namespace: Namespace) -> None:
    """In a rank on another machine, whose disk may not be the caller's."""
    for logger in _csv_loggers(trainer, namespace):
        if _HAS_RUN in vars(logger):
            logger._fs.makedirs(logger.log_dir, exist_ok=True)
            _append_from_now_on(logger, namespace)


def _append_from_now_on(logger: CSVLogger, namespace: Namespace) -> None:
    if logger._experiment is None:
        writer = object.__new__(namespace.module("loggers.csv_logs").ExperimentWriter)
        writer._check_log_dir_exists = lambda: None
        writer.__init__(logger.log_dir)
        del writer._check_log_dir_exists
        logger._experiment = writer
    if logger._fs.isfile(path := logger.experiment.metrics_file_path):
        with logger._fs.open(path, "r", newline="") as file:
            logger.experiment.metrics_keys = next(csv.reader(file), [])


def _numbered(trainer: Trainer, namespace: Namespace) -> list[CSVLogger | TensorBoardLogger]:
    stock = namespace.module("loggers")
    return [logger for logger in trainer.loggers if isinstance(logger, stock.TensorBoardLogger | stock.CSVLogger)]


def _csv_loggers(trainer: Trainer, namespace: Namespace) -> list[CSVLogger]:
    """Those that write in this process, with Lightning's own writer."""
    stock = namespace.module("loggers").CSVLogger
    loggers = [logger for logger in trainer.loggers if isinstance(logger, stock) and trainer.is_global_zero]
    return [logger for logger in loggers if type(logger).experiment is stock.experiment]
