"""The Lightning classes that ``rankwise.testing`` drives. They live here because only the bridge imports Lightning."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from rankwise.lightning.trainer import Trainer


class Task(pl.LightningModule):
    """Trains a recipe's network. Without a ``network``, it builds one in ``configure_model``."""

    def __init__(self, recipe: Any, network: Any = None, save_start_to: Path | None = None) -> None:
        super().__init__()
        self.recipe = recipe
        self.network = network
        self.save_start_to = save_start_to

    def configure_model(self) -> None:
        if self.network is None:
            self.network = self.recipe.network()

    def on_train_start(self) -> None:
        if self.save_start_to is not None:
            self.trainer.save_checkpoint(self.save_start_to, weights_only=True)

    def training_step(self, batch: list[Tensor]) -> Any:
        return self.network.loss(batch)

    def test_step(self, batch: list[Tensor]) -> None:
        self.log("loss", self.network.loss(batch), sync_dist=True, batch_size=len(batch[0]))

    def configure_optimizers(self) -> Any:
        optimizer = self.recipe.optimizer(self)
        return [optimizer], [{"scheduler": self.recipe.scheduler(optimizer), "interval": "step"}]


def quiet_trainer(recipe: Any, **flags: Any) -> Trainer:
    return Trainer(
        accumulate_grad_batches=recipe.accumulate,
        gradient_clip_val=recipe.clip_norm or recipe.clip_value,
        gradient_clip_algorithm="value" if recipe.clip_value else None,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **flags,
    )


@contextmanager
def without_notices() -> Iterator[None]:
    """Keep the many short runs' plans and notices from burying the table."""
    previous = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(previous)
