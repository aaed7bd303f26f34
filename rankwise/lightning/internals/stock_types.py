"""Lightning's classes, for annotations. One namespace's stand for both, and neither is imported at run time."""

# Every name that is imported here is for other files.
# mypy: implicit-reexport
# ruff: noqa: F401

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.fabric.plugins import ClusterEnvironment
    from lightning.pytorch import Callback, LightningDataModule, LightningModule
    from lightning.pytorch.accelerators import Accelerator
    from lightning.pytorch.callbacks import WeightAveraging
    from lightning.pytorch.core.optimizer import LightningOptimizer
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop as EvaluationLoop
    from lightning.pytorch.loops.fetchers import _DataFetcher as DataFetcher
    from lightning.pytorch.loops.fit_loop import _FitLoop as FitLoop
    from lightning.pytorch.loops.loop import _Loop as Loop
    from lightning.pytorch.loops.prediction_loop import _PredictionLoop as PredictionLoop
    from lightning.pytorch.plugins import CheckpointIO, Precision
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
    from lightning.pytorch.strategies.xla import XLAStrategy
    from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector as StockConnector
    from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata as Metadata
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection as ResultCollection
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric as ResultMetric
    from lightning.pytorch.utilities import CombinedLoader
    from lightning.pytorch.utilities.model_summary.model_summary import ModelSummary
    from lightning.pytorch.utilities.types import LRSchedulerConfig

    class Trainer(pl.Trainer):  # with the attributes that its connectors add
        callbacks: list[Callback]
        datamodule: LightningDataModule | None
        fast_dev_run: int
        profiler: pl.profilers.Profiler
        _last_val_time: float
        reload_dataloaders_every_n_epochs: int

else:

    def __getattr__(name: str) -> object:
        if not name[0].isupper():  # such as __path__, which the import system asks for
            raise AttributeError(name)
        return Any
