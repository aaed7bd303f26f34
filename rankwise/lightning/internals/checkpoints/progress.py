"""Where a fit stands, exactly, at whatever moment a checkpoint is asked for."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from torch import Tensor

from rankwise.context import RankContext
from rankwise.data import positions, randomness
from rankwise.data.feed import name_of
from rankwise.data.reader import Point, Position, Reader
from rankwise.lightning.internals.data.fetching import current_fetch, readers_of
from rankwise.lightning.internals.metrics import totals
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.preemption.validation import ValidationGivenUp
from rankwise.lightning.internals.stock_types import DataFetcher, Trainer

# What has happened last, and so what a resumed run still owes.
TRAINED = "trained"
VALIDATED = "validated"
BATCH_OVER = "batch over"
EPOCH_HOOKS = "epoch hooks"
EPOCH_OVER = "epoch over"
MID_EPOCH = (TRAINED, VALIDATED, BATCH_OVER)


class FitPosition(NamedTuple):
    counters: dict[str, Any]
    loaders: list[Any]
    """A ``Point`` for each reader or, once the epoch's data is over, its ``Position``."""
    random: Any
    resumed_totals: list[dict[str, Any]]
    logged: list[totals.RunningTotal]
    evaluation_warm: bool


class Progress:
    """Follows the fit loop. Gradients are in no checkpoint, so a moment inside a step counts as the one before it."""

    def __init__(self, trainer: Trainer, context: RankContext, patches: Patches) -> None:
        self._trainer = trainer
        self._context = context
        self._fit_loop = fit_loop = trainer.fit_loop
        self._loop = loop = fit_loop.epoch_loop
        self.stage: str | None = None
        self.resumed_totals: list[dict[str, Any]] = []
        """What was logged in this epoch before it was resumed."""
        self.evaluation_was_warm = False
        self._before_step: FitPosition | None = None
        self._ready_before = 0
        self._resumed_cursors: list[Any] = []
        self._resumed_cycled: list[bool] = []
        self._stopped: FitPosition | None = None
        """The position to save, where the loop has gone past it on its way out."""
        self._random_at_stop: Any = None
        patches.around(fit_loop, "on_advance_start", self._start_epoch)
        patches.around(loop, "advance", self._advance)
        patches.around(loop.val_loop, "run", self._validate)
        patches.around(loop.val_loop, "_on_evaluation_end", self._end_validation)
        patches.around(loop, "on_advance_end", self._end_batch)
        patches.around(fit_loop, "on_advance_end", self._end_epoch)

    @property
    def readers(self) -> list[Reader]:
        return readers_of(self._fit_loop)

    def _start_epoch(self, stock: Callable[[], None]) -> None:
        self.stage, self._stopped, self._random_at_stop = EPOCH_OVER, None, None
        self._before_step = self._now()
        stock()

    def _advance(self, stock: Callable[[Any], None], fetcher: DataFetcher) -> None:
        if self.stage == BATCH_OVER and not self._loop._should_accumulate():
            self._before_step = self._now()
        stage, self.stage, self._stopped, self._random_at_stop = self.stage, TRAINED, None, None
        self._ready_before = self._loop.batch_progress.current.ready
        try:
            stock(fetcher)
        except StopIteration:
            self.stage = stage
            raise

    def _validate(self, stock: Callable[[], Any]) -> Any:
        before = self._position() if self.stage == TRAINED else None
        try:
            return stock()
        except ValidationGivenUp:
            assert before is not None
            self._stopped = before._replace(counters=before.counters | {"validation_owed": True})
            raise

    def _end_validation(self, stock: Callable[[], None]) -> None:
        if self.stage == TRAINED:
            self.stage = VALIDATED
        stock()

    def _end_batch(self, stock: Callable[[Any], None], fetcher: DataFetcher) -> None:
        if self._trainer.should_stop and not self._validation_is_due(fetcher):
            self._random_at_stop = randomness.capture(self._context.device)  # stopping adds a validation, which draws
        stock(fetcher)
        self.stage = BATCH_OVER

    def _validation_is_due(self, fetcher: DataFetcher) -> bool:
        with Patches() as patches:
            patches.set(self._trainer, "should_stop", False)
            return bool(self._loop._should_check_val_fx(fetcher))

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        trainer = self._trainer
        stops = 0 <= trainer.max_steps <= trainer.global_step or (
            trainer.should_stop and self._fit_loop._can_stop_early
        )
        if stops and self.stage == BATCH_OVER and not self._loop._num_ready_batches_reached():
            # Lightning now counts the epoch as done, though its data is not.
            position = self._position()
            self._stopped = position._replace(counters=position.counters | {"stopped": True})
        totals.add(self._loop._results, self.resumed_totals, self._context.device)
        self.stage, self.resumed_totals, self._random_at_stop = EPOCH_HOOKS, [], None
        stock()
        self.stage = EPOCH_OVER

    def resumed(self, stage: str, cycled: list[bool]) -> None:
        """The loop has been put back into an epoch, and has fetched nothing yet."""
        self.stage, self._ready_before = stage, -1
        self._resumed_cursors, self._resumed_cycled = [reader.cursor for reader in self.readers], cycled
        self._before_step = self._now()

    def _now(self) -> FitPosition:
        loop, readers, stage = self._loop, self.readers, self.stage
        fetch = current_fetch(self._fit_loop)
        counters = {
            "stage": stage,
            "step": loop.global_step,
            "epoch": self._trainer.current_epoch,
            "batch": loop.batch_progress.current.ready,
            "all_batches": loop.batch_progress.total.ready,
            "logged_steps": loop._batches_that_stepped,
            "last": loop._num_ready_batches_reached(),
            "cycled": fetch.cycled if fetch else self._resumed_cycled,
            "stopped": False,
            "reloads": [self._fit_loop._last_train_dl_reload_epoch, loop.val_loop._last_val_dl_reload_epoch],
        }
        loaders: list[Any]
        if stage in MID_EPOCH and not counters["last"]:
            cursors = fetch.cursors if fetch else self._resumed_cursors or [None] * len(readers)
            loaders = [reader.point(cursor) for reader, cursor in zip(readers, cursors, strict=True)]
        else:
            loaders = [reader.position(Point(reader.cursor), epoch_over=True) for reader in readers]
        random = self._random_at_stop or randomness.capture(self._context.device)
        warm = self.evaluation_was_warm or any(reader.is_warm for reader in readers_of(loop.val_loop))
        return FitPosition(counters, loaders, random, self.resumed_totals, totals.hold(loop._results), warm)

    def _position(self) -> FitPosition:
        loop, before = cast(Any, self._loop), self._before_step
        if self.stage in MID_EPOCH and before is not None and before.counters["step"] == loop.global_step:
            unfinished = loop.batch_progress.current.processed <= self._ready_before
            if unfinished or loop._should_accumulate():
                return before
        return self._now()

    def entry(self) -> dict[str, Any] | None:
        """Collective: what a checkpoint holds for data. None before training has begun."""
        if self.stage is None:
            return None
        position = self._stopped or self._position()
        counters = position.counters
        epochs = counters["epoch"] + (counters["stage"] != EPOCH_OVER)
        loaders: list[Position] = [
            (reader.position(at) if isinstance(at, Point) else at) | {"name": name_of(reader.loader), "epochs": epochs}
            for reader, at in zip(self.readers, position.loaders, strict=False)
        ]
        connector = self._trainer._logger_connector
        metrics = connector.callback_metrics if self.stage == EPOCH_HOOKS else connector._callback_metrics
        entry = positions.gather(
            self._context,
            loaders,
            position.random,
            totals=position.resumed_totals + totals.as_plain_values(position.logged)
            if counters["stage"] in MID_EPOCH
            else [],
            metrics={name: value.item() for name, value in metrics.items() if _is_number(value)},
        )
        return entry | {"evaluation_warm": position.evaluation_warm, "trainer": counters}


def _is_number(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
