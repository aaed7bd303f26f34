"""Lightning's classes, for annotations. One namespace's stand for both, and neither is imported at run time."""

from typing import TYPE_CHECKING, Any

__all__ = ["Callback", "DataFetcher", "EvaluationLoop", "LightningModule", "ResultCollection", "Trainer"]

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch import Callback, LightningModule
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop as EvaluationLoop
    from lightning.pytorch.loops.fetchers import _DataFetcher as DataFetcher
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection as ResultCollection

    class Trainer(pl.Trainer):  # with the attributes that its connectors add
        callbacks: list[Callback]
        datamodule: pl.LightningDataModule | None
        fast_dev_run: int
        profiler: pl.profilers.Profiler
        _last_val_time: float
        reload_dataloaders_every_n_epochs: int

else:
    Callback = DataFetcher = EvaluationLoop = LightningModule = ResultCollection = Trainer = Any
