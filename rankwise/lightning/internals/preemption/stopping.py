"""The decisions that steer Lightning's fit loop, made once for all ranks.

Lightning reads ``trainer.should_stop`` and the clock on each rank. Every point at which it does comes right after an
exchange here, so a stop that one rank asks for ends all at the same step.
"""

import math
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from rankwise.collectives.control import Flag
from rankwise.context import RankContext
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import DataFetcher, Trainer
from rankwise.rank_zero import rank_zero_info


class Stopping:
    def __init__(self, trainer: Trainer, namespace: Namespace, context: RankContext, patches: Patches) -> None:
        self._trainer = trainer
        self._namespace = namespace
        self._context = context
        self._interval = getattr(trainer, "_val_check_time_interval", None)  # since Lightning 2.6
        self._validation_is_due = False
        self._time_is_up = False
        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        patches.around(fit_loop, "run", self._run)
        for name in ("on_run_start", "on_advance_start", "on_advance_end"):
            patches.around(fit_loop, name, self._then_agree)
        patches.around(epoch_loop.val_loop, "run", self._then_agree)
        # The first thing after on_train_batch_end that reads should_stop.
        patches.around(trainer._logger_connector, "update_train_step_metrics", self._end_step)
        if self._interval is not None:
            patches.around(epoch_loop, "_should_check_val_fx", self._by_agreed_clock)

    def agree(self, also: Flag = Flag.NONE) -> None:
        trainer = self._trainer
        if trainer.should_stop or self._time_is_up:
            also |= Flag.FINISH
        seen = self._context.control.exchange(also)
        self._time_is_up = False
        self._validation_is_due = Flag.VALIDATE in seen
        trainer.should_stop = Flag.FINISH in seen or Flag.STOP in seen

    def _run(self, stock: Callable[[], None]) -> None:
        stock_check = self._namespace.module("callbacks").Timer._check_time_remaining
        with Patches() as patches:
            for callback in self._trainer.callbacks if self._context.world_size > 1 else ():
                if getattr(type(callback), "_check_time_remaining", None) is stock_check:
                    patches.set(callback, "_check_time_remaining", partial(self._check_time, callback))
            self.agree()
            stock()

    def _then_agree(self, stock: Callable[[], Any]) -> Any:
        result = stock()
        self.agree()
        return result

    def _end_step(self, stock: Callable[[], None]) -> None:
        is_due = self._interval is not None and time.monotonic() - self._trainer._last_val_time >= self._interval
        self.agree(Flag.VALIDATE if is_due else Flag.NONE)
        stock()

    def _check_time(self, timer: Any, trainer: Trainer) -> None:
        """The Timer's own check broadcasts at every step. This one rides on the step's exchange."""
        if self._context.rank == 0 and timer.time_remaining() <= 0:
            self._time_is_up = True
            if timer._verbose:
                rank_zero_info("Time limit reached after %s. Stopping.", timedelta(seconds=int(timer.time_elapsed())))

    def _by_agreed_clock(self, stock: Callable[[Any], bool], fetcher: DataFetcher) -> bool:
        with Patches() as patches:
            patches.set(self._trainer, "_last_val_time", -math.inf if self._validation_is_due else math.inf)
            return stock(fetcher)
