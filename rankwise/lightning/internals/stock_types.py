"""Lightning's classes, for annotations. One namespace's stand for both, and neither is imported at run time."""

from typing import TYPE_CHECKING, Any

__all__ = [
    "Accelerator",
    "CSVLogger",
    "Callback",
    "CheckpointIO",
    "ClusterEnvironment",
    "DataFetcher",
    "EvaluationLoop",
    "LRSchedulerConfig",
    "LightningModule",
    "LightningOptimizer",
    "ModelSummary",
    "Precision",
    "ResultCollection",
    "StockConnector",
    "TensorBoardLogger",
    "Trainer",
    "WeightAveraging",
]

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.fabric.plugins import ClusterEnvironment
    from lightning.pytorch import Callback, LightningModule
    from lightning.pytorch.accelerators import Accelerator
    from lightning.pytorch.callbacks import WeightAveraging
    from lightning.pytorch.core.optimizer import LightningOptimizer
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop as EvaluationLoop
    from lightning.pytorch.loops.fetchers import _DataFetcher as DataFetcher
    from lightning.pytorch.plugins import CheckpointIO, Precision
    from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector as StockConnector
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection as ResultCollection
    from lightning.pytorch.utilities.model_summary.model_summary import ModelSummary
    from lightning.pytorch.utilities.types import LRSchedulerConfig

    class Trainer(pl.Trainer):  # with the attributes that its connectors add
        callbacks: list[Callback]
        datamodule: pl.LightningDataModule | None
        fast_dev_run: int
        profiler: pl.profilers.Profiler
        _last_val_time: float
        reload_dataloaders_every_n_epochs: int

else:
    globals().update(dict.fromkeys(__all__, Any))
