"""Giving up a validation inside a fit, so that a preempted job can save before its grace period is over.

The resumed run validates again from the first batch. So the checkpoint must be the one from before the validation,
and a validation that has left a trace in it runs to its end instead. Its end hooks are no way to undo such traces:
they would take a part of the data for all of it.
"""

from collections.abc import Callable
from typing import Any

from rankwise.checkpoints.fingerprint import fingerprint
from rankwise.collectives.control import PREEMPTED
from rankwise.lightning.internals.engine_view import EngineView
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import Callback, EvaluationLoop, PredictionLoop, Trainer
from rankwise.rank_zero import rank_zero_info

_HOOKS_BEFORE_THE_END = tuple(
    f"on_validation_{moment}" for moment in ("start", "epoch_start", "batch_start", "batch_end")
)


class ValidationGivenUp(Exception):
    """Raised on every rank after the same batch."""


def steps_match_across_ranks(loop: EvaluationLoop | PredictionLoop, namespace: Namespace) -> bool:
    """Fillers give every rank equally many batches, but a step that takes ``dataloader_iter`` may use any number."""
    hands_over_iterator = namespace.module("loops.fetchers")._DataLoaderIterDataFetcher
    return loop.trainer.world_size == 1 or not isinstance(loop._data_fetcher, hands_over_iterator)


class Validation:
    def __init__(self, trainer: Trainer, namespace: Namespace, engine: EngineView, patches: Patches) -> None:
        self._trainer = trainer
        self._namespace = namespace
        self._context = engine.context
        self._engine = engine
        self._loop = trainer.fit_loop.epoch_loop.val_loop
        self.may_leave: Callable[[], bool] = lambda: False
        self._next_is_lightnings = self._may_end_early = False
        self._before: int | None = None
        self._progress_before: dict[str, Any] = {}
        patches.around(self._loop, "run", self._run)
        patches.around(self._loop, "setup_data", self._begin)
        patches.around(self._loop, "_evaluation_step", self._step)

    def is_given_up_in(self, end_batch: Callable[[], None]) -> bool:
        """Call ``end_batch``, in which Lightning validates when that is due. One that a callback starts always ends."""
        self._next_is_lightnings = True
        try:
            end_batch()
        except ValidationGivenUp:
            self._trainer.training = True
            return True
        finally:
            self._next_is_lightnings = False
        return False

    def _run(self, stock: Callable[[], Any]) -> Any:
        self._may_end_early = self._next_is_lightnings and self.may_leave()
        self._next_is_lightnings = False
        try:
            return stock()
        finally:
            self._may_end_early = False

    def _begin(self, stock: Callable[[], None]) -> None:
        if self._may_end_early:
            if self._context.control.agreed & PREEMPTED:
                raise ValidationGivenUp
            self._before, self._progress_before = self._fingerprint(), self._loop.batch_progress.state_dict()
        stock()

    def _step(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        may_end = self._may_end_early and steps_match_across_ranks(self._loop, self._namespace)
        if not (may_end and self._context.control.exchange() & PREEMPTED):
            return
        self._swap_averaged_weights()
        if traces := [trace for trace in self._context.world.gather_objects(self._trace()) if trace]:
            self._swap_averaged_weights()
            self._may_end_early = False
            rank_zero_info("The validation runs to its end before the save, because %s.", traces[0])
            return
        self._loop.batch_progress.load_state_dict(self._progress_before)
        self._loop._results.reset()
        self._loop._on_evaluation_model_train()
        raise ValidationGivenUp

    def _swap_averaged_weights(self) -> None:
        averaging: Any = getattr(self._namespace.module("callbacks"), "WeightAveraging", ())  # new in Lightning 2.6
        for callback in self._trainer.callbacks:
            if isinstance(callback, averaging) and callback._average_model is not None:
                callback._swap_models(self._trainer.lightning_module)

    def _fingerprint(self) -> int | None:
        return fingerprint(self._engine.state, [config.scheduler for config in self._trainer.lr_scheduler_configs])

    def _trace(self) -> str | None:
        """What a checkpoint could hold of this validation."""
        now = self._fingerprint()
        if None in (now, self._before):
            return "the module's state_dict holds something that cannot be checked for changes"
        if now != self._before:
            return "the module's state_dict or a learning rate has changed since it began"
        for callback in self._trainer.callbacks:
            saves_state = self._has_own(callback, "state_dict", "on_save_checkpoint")
            if saves_state and self._has_own(callback, *_HOOKS_BEFORE_THE_END):
                return f"{type(callback).__name__} follows it and saves state in checkpoints"
        return None

    def _has_own(self, callback: Callback, *hooks: str) -> bool:
        return not all(self._namespace.defines(getattr(callback, hook)) for hook in hooks)
