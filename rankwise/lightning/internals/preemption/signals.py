"""What a Trainer does once the ranks have agreed on a signal. Replaces Lightning's own handlers."""

from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any, NoReturn, cast

from rankwise.collectives.control import PREEMPTED, Flag
from rankwise.context import RankContext
from rankwise.health.preemption import preempted
from rankwise.lightning.internals.checkpoints.saving import Files
from rankwise.lightning.internals.engine_view import EngineView
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.preemption.restarts import Restarts
from rankwise.lightning.internals.preemption.stopping import Stopping
from rankwise.lightning.internals.preemption.validation import Validation, steps_match_across_ranks
from rankwise.lightning.internals.stock_types import DataFetcher, EvaluationLoop, PredictionLoop, Trainer
from rankwise.rank_zero import rank_zero_info

Leave = Callable[[str], NoReturn]


def install(
    trainer: Trainer,
    namespace: Namespace,
    engine: EngineView,
    files: Files,
    release_model: Callable[[], None],
    patches: Patches,
) -> None:
    context = engine.context
    leave = partial(_leave, trainer, context, release_model)
    trainer._signal_connector.received_sigterm = False
    patches.set(trainer._signal_connector, "register_signal_handlers", lambda: None)
    patches.set(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None)
    restarts = Restarts(trainer, context, engine.saves, files, patches)
    if trainer.state.fn == "fit":
        _Fit(trainer, namespace, engine, restarts, leave, patches)
    else:
        _leave_between_batches(trainer, namespace, context, leave, patches)


class _Fit:
    """Saves at the next optimizer-step boundary, and leaves."""

    def __init__(
        self,
        trainer: Trainer,
        namespace: Namespace,
        engine: EngineView,
        restarts: Restarts,
        leave: Leave,
        patches: Patches,
    ) -> None:
        self._trainer, self._context, self._saves = trainer, engine.context, engine.saves
        self._restarts, self._leave = restarts, leave
        self._stopping = Stopping(trainer, namespace, engine.context, patches)
        self._validation = Validation(trainer, namespace, engine, patches)
        self._validation.may_leave = lambda: self._is_between_steps and not self._is_tuning
        self._is_set_up = False
        self._open_runs = 0
        patches.around(trainer, "_run_stage", self._run_stage)
        patches.around(trainer.fit_loop.epoch_loop, "on_advance_end", self._end_batch)
        patches.around(trainer.fit_loop, "on_advance_end", self._end_epoch)
        patches.around(trainer.fit_loop, "run", self._run)

    def _end_batch(self, stock: Callable[[Any], None], fetcher: DataFetcher) -> None:
        self._saves.check(self._context.control)
        if self._validation.is_given_up_in(partial(stock, fetcher)):
            self._save_and_leave()
        if self._must_leave and self._is_between_steps and not self._trainer.fit_loop.epoch_loop._is_training_done:
            self._save_and_leave()

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        stock()
        if self._must_leave and not self._is_ending:
            self._save_and_leave()

    def _run_stage(self, stock: Callable[[], Any]) -> Any:
        self._is_set_up = True
        return stock()

    def _run(self, stock: Callable[[], None]) -> None:
        self._open_runs += 1
        try:
            stock()
            if not self._is_tuning:
                self._restarts.note_end()
                self._stopping.agree()
            if self._must_leave:
                self._save_and_leave()
        finally:
            self._open_runs -= 1

    @property
    def _is_tuning(self) -> bool:
        """The Tuner runs the loop from inside hooks, on weights that it then throws away."""
        return not self._is_set_up or self._open_runs > 1

    @property
    def _must_leave(self) -> bool:
        agreed = self._context.control.agreed
        return bool(agreed and agreed & PREEMPTED and not self._is_tuning)

    @property
    def _is_between_steps(self) -> bool:
        return not (self._trainer.fit_loop.epoch_loop._should_accumulate() or self._is_ending)

    @property
    def _is_ending(self) -> bool:
        """A finished fit runs its last hooks before it saves, since a resumed one would skip them."""
        trainer = self._trainer
        return bool(
            (trainer.should_stop and trainer.fit_loop._can_stop_early)
            or 0 <= trainer.max_steps <= trainer.global_step
            or 0 <= cast(int, trainer.max_epochs) <= trainer.current_epoch
        )

    def _save_and_leave(self) -> NoReturn:
        path = self._restarts.preemption_path()
        with self._saves.next_save(self._context.control):
            self._trainer.save_checkpoint(path, weights_only=False)
        self._saves.finish()
        self._leave(f"after step {self._trainer.global_step}, which is saved in {path}")


def _leave_between_batches(
    trainer: Trainer, namespace: Namespace, context: RankContext, leave: Leave, patches: Patches
) -> None:
    """Validate, test and predict have nothing to save."""
    loop = cast(EvaluationLoop | PredictionLoop, trainer._active_loop)

    def leave_if_signalled(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        result = stock(*args, **kwargs)
        if context.control.exchange() & PREEMPTED:
            leave(f"trainer.{cast(Enum, trainer.state.fn).value}()")
        return result

    def step(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        if steps_match_across_ranks(loop, namespace):
            return leave_if_signalled(stock, *args, **kwargs)
        return stock(*args, **kwargs)

    patches.around(loop, "_predict_step" if trainer.predicting else "_evaluation_step", step)
    patches.around(loop, "run", leave_if_signalled)


def _leave(trainer: Trainer, context: RankContext, release_model: Callable[[], None], where: str) -> NoReturn:
    flags = context.control.agreed
    for logger in trainer.loggers:
        logger.save()
        logger.finalize("finished")
    rank_zero_info("Stopped %s.", where)
    trainer._signal_connector.received_sigterm = bool(flags & Flag.TERMINATE)
    release_model()  # with all ranks here, engines can hand back whole weights; after a fault they cannot
    raise preempted(flags, context.options)
