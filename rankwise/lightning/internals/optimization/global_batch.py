"""``global_batch_size`` in Lightning's fit loop, which counts in batches. How many make a step depends on the ranks."""

import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from rankwise.data.feed import Feed
from rankwise.data.inspection import length_of
from rankwise.errors import ConfigurationError
from rankwise.lightning.internals.data.fetching import current_fetch, readers_of
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import DataFetcher, Trainer

_DERIVED = "_rankwise_accumulation"  # on the trainer, so that a later fit does not take it for the user's


def asked_accumulation(trainer: Trainer) -> int:
    """The user's own ``accumulate_grad_batches``."""
    present: int = trainer.accumulate_grad_batches
    return 1 if vars(trainer).get(_DERIVED) == present else present


class GlobalBatch:
    """Derives the accumulation, and makes the flags that count training batches count optimizer steps."""

    def __init__(self, trainer: Trainer, namespace: Namespace, feed: Feed, patches: Patches) -> None:
        self._trainer, self._feed = trainer, feed
        self._size = feed.context.options.global_batch_size
        self._fit_loop: Any = trainer.fit_loop
        self._scheduler_type = namespace.module("callbacks").GradientAccumulationScheduler
        self._asked = asked_accumulation(trainer)
        self._accumulation = 1
        self._batch = ExitStack()
        loop = trainer.fit_loop.epoch_loop
        patches.around(trainer.fit_loop, "_load_combined_loader_states", self._derive)
        patches.around(loop, "advance", self._advance)
        patches.around(loop, "_should_check_val_fx", self._validates_by_steps)
        patches.around(trainer._logger_connector, "on_batch_start", self._start_batch)

    def _derive(self, stock: Callable[[], None]) -> None:
        stock()
        trainer, readers = self._trainer, readers_of(self._fit_loop)
        if len(readers) != 1:
            raise ConfigurationError(
                f"global_batch_size={self._size} counts the rows of one training loader, and there are "
                f"{len(readers)}. Join their datasets in one loader, or drop global_batch_size."
            )
        self._accumulation = accumulation = readers[0].batches_a_step
        # micro_batch_size multiplies an accumulation that is right for the loader's own batches.
        own = getattr(trainer.train_dataloader, "batch_size", 0) or 0
        is_split = self._asked * own * self._feed.context.data_replica[1] == self._size
        if self._asked not in (1, accumulation) and not is_split:
            raise self._contradiction(f"accumulate_grad_batches={self._asked}")
        if any(isinstance(each, self._scheduler_type) for each in trainer.callbacks):
            raise self._contradiction("a GradientAccumulationScheduler")
        if accumulation > 1 and not trainer.lightning_module.automatic_optimization:
            raise ConfigurationError(
                f"{self._derivation}, and Lightning does not accumulate under manual optimization. "
                "Raise batch_size or the number of ranks until one batch a rank is enough."
            )
        trainer.accumulate_grad_batches = vars(trainer)[_DERIVED] = accumulation
        self._limit_steps()

    @property
    def _derivation(self) -> str:
        parts, batch_size = readers_of(self._fit_loop)[0].layout[:2]
        return (
            f"global_batch_size={self._size} takes {self._accumulation} batch(es) a step with batch_size={batch_size} "
            f"and the data in {parts} part(s)"
        )

    def _contradiction(self, asked: str) -> ConfigurationError:
        return ConfigurationError(
            f"{self._derivation}, which contradicts {asked}. Drop that: accumulation follows from global_batch_size."
        )

    def _limit_steps(self) -> None:
        limit, (reader,) = self._trainer.limit_train_batches, readers_of(self._fit_loop)
        length = math.inf if (known := length_of(reader)) is None else known
        if isinstance(limit, int):
            steps = limit
        elif limit == 1 or length == math.inf:  # Lightning has refused a fraction of an unknown length
            return
        elif not (steps := int(self._steps_in(length) * limit)):
            raise ConfigurationError(
                f"limit_train_batches={limit} leaves none of the epoch's {self._steps_in(length)} steps of "
                f"global_batch_size={self._size} rows. Raise it."
            )
        reader.limit = steps * self._accumulation
        self._fit_loop._combined_loader.limits = [min(length, reader.limit)]

    def _steps_in(self, batches: float) -> int:
        return math.ceil(batches / self._accumulation)

    def _advance(self, stock: Callable[[DataFetcher], None], fetcher: DataFetcher) -> None:
        if type(fetcher).__name__ == "_DataLoaderIterDataFetcher":
            raise ConfigurationError(
                f"global_batch_size={self._size} weighs each batch, but training_step takes a dataloader_iter and "
                "fetches for itself. Take a batch instead, or drop global_batch_size."
            )
        with self._batch:
            stock(fetcher)

    def _start_batch(self, stock: Callable[..., None], *args: Any) -> None:
        stock(*args)
        trainer = self._trainer
        if not trainer.training or (fetch := current_fetch(self._fit_loop)) is None or fetch.cursors[0] is None:
            return
        if trainer.accumulate_grad_batches != self._accumulation:
            raise self._contradiction(f"accumulate_grad_batches={trainer.accumulate_grad_batches}")
        micro_batch = fetch.cursors[0].micro_batch
        if micro_batch is None or micro_batch.index != self._fit_loop.epoch_loop.batch_idx % self._accumulation:
            raise ConfigurationError(
                f"This epoch's batches do not line up with steps of global_batch_size={self._size} rows. If it was "
                "resumed, the checkpoint had steps of another size: resume with that, or from the end of an epoch."
            )
        self._batch.enter_context(self._feed.training(micro_batch))

    def _validates_by_steps(self, stock: Callable[[DataFetcher], bool], fetcher: DataFetcher) -> bool:
        trainer, loop = self._trainer, self._fit_loop.epoch_loop
        if trainer.val_check_batch in (None, math.inf):  # by the clock, or at the end of a stream
            return stock(fetcher)
        interval, across_epochs = trainer.val_check_interval, trainer.check_val_every_n_epoch is None
        if trainer.num_training_batches != math.inf:
            steps = self._steps_in(trainer.num_training_batches)
            if not isinstance(interval, int):
                interval = max(1, int(steps * interval))
            elif interval > steps and trainer.enable_validation and not across_epochs:
                raise ConfigurationError(
                    f"val_check_interval={interval} counts steps of global_batch_size={self._size} rows, and an epoch "
                    f"has {steps}. Lower it, or count across epochs with check_val_every_n_epoch=None."
                )
        done = trainer.global_step if across_epochs else self._steps_in(loop.batch_idx + 1)
        is_due = not loop._should_accumulate() and done % interval == 0
        with Patches() as patches:
            patches.set(trainer, "val_check_batch", 1 if is_due else sys.maxsize)
            return stock(fetcher)
