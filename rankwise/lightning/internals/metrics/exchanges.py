"""The fixed points in Lightning's loops at which ranks exchange what they have logged."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from rankwise.context import RankContext
from rankwise.data.counts import checked_count
from rankwise.data.feed import Feed
from rankwise.errors import ConfigurationError
from rankwise.lightning.internals.metrics.repeats import RepeatedCalls
from rankwise.lightning.internals.metrics.sync import MetricSync
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import Trainer
from rankwise.strategies.loss_weights import AnyRank

_NOTHING = nullcontext()
_AFTER_BACKWARD_BEGINS = (
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)


def install(trainer: Trainer, namespace: Namespace, feed: Feed, patches: Patches) -> AnyRank | None:
    """Returns the exchange to make before each backward pass, if any. It also carries the stepper's flag."""
    module, epoch_loop = trainer.lightning_module, trainer.fit_loop.epoch_loop
    loops = (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)
    syncs = {id(loop._results): MetricSync(loop._results, module, namespace, feed, patches) for loop in loops}
    # Callbacks keep the module's log methods, and would take ours along into a later pickle.
    patches.callback(trainer._callback_connector._attach_model_logging_functions)
    is_stock = getattr(module.log, "__func__", None) is namespace.module("core").LightningModule.log
    log = RepeatedCalls(trainer, module.log, syncs).log if is_stock else module.log  # an override sees every call
    patches.set(module, "log", partial(_log_with_count, log))
    patches.around(module, "log_dict", _log_with_count)
    if module._compiler_ctx is not None:  # tracing self.log recompiles at best, or crashes
        patches.around(module, "log", torch.compiler.disable(lambda log, *args, **kwargs: log(*args, **kwargs)))
    exchanges = _Exchanges(trainer, namespace, feed.context, syncs, patches) if feed.context.world_size > 1 else None
    after = {} if exchanges is None else exchanges.after_action
    is_idle = type(trainer.profiler) is namespace.module("profilers").PassThroughProfiler
    stock_profile = trainer.profiler.profile

    # Lightning runs every hook inside profiler.profile(name): the one place that is between any two of them.
    def profile(action: str) -> AbstractContextManager[Any]:
        profiled = _NOTHING if is_idle else stock_profile(action)
        return _followed_by(profiled, after[action]) if action in after else profiled

    patches.set(trainer.profiler, "profile", profile)
    # Under XLA, reducing values between forward and backward would cut the step's graph in two.
    if exchanges is None or not module.automatic_optimization or feed.context.device.type == "xla":
        return None
    return exchanges.before_backward


def _log_with_count(log: Callable[..., None], /, *args: Any, mean_over: object = None, **options: Any) -> None:
    """Lightning's ``batch_size`` is that weight already, under a name that hides it."""
    if mean_over is not None:
        if options.get("batch_size") is not None:
            raise ConfigurationError("self.log got both mean_over and batch_size, two weights for one mean. Keep one.")
        if (how := options.get("reduce_fx", "mean")) not in ("mean", "avg", torch.mean):
            raise ConfigurationError(f"self.log got mean_over, which weighs a mean, and reduce_fx={how!r}. Keep one.")
        options = {"sync_dist": not options.get("rank_zero_only"), **options, "batch_size": checked_count(mean_over)}
    log(*args, **options)


@contextmanager
def _followed_by(profiled: AbstractContextManager[Any], then: Callable[[], None]) -> Iterator[None]:
    with profiled:
        yield
    then()


class _Exchanges:
    def __init__(
        self,
        trainer: Trainer,
        namespace: Namespace,
        context: RankContext,
        syncs: dict[int, MetricSync],
        patches: Patches,
    ) -> None:
        self._trainer = trainer
        self._namespace = namespace
        self._world = context.world
        self._syncs = syncs
        module = f"[LightningModule]{type(trainer.lightning_module).__name__}"
        self._batch_end = f"{module}.on_train_batch_end"
        self.after_action: dict[str, Callable[[], None]] = {
            f"{module}.on_train_start": self._look_for_late_logging,
            "run_training_batch": self._exchange_after_batch,
            **{f"{module}.on_{stage}_epoch_end": self._exchange_epoch for stage in ("train", "validation", "test")},
        }
        self._logs_after_backward = self._has_exchanged = False
        patches.around(trainer._logger_connector, "epoch_end_reached", self._at_epoch_end)
        patches.around(trainer._logger_connector, "update_eval_step_metrics", self._at_evaluation_step)

    @property
    def _sync(self) -> MetricSync:
        return self._syncs[id(self._trainer._results)]

    def _exchange_step(self) -> None:
        self._sync.exchange_step()

    def before_backward(self, flag: bool) -> bool:
        """The ranks have to agree on a flag here, and nearly all of a step's values have been logged by now."""
        self._has_exchanged = True
        return self._sync.exchange_step(flag=flag)

    def _exchange_after_batch(self) -> None:
        if self._logs_after_backward or not self._has_exchanged:
            self._sync.exchange_step()
        self._has_exchanged = False

    def _exchange_epoch(self) -> None:
        self._sync.exchange_epoch()

    def _look_for_late_logging(self) -> None:
        """Later hooks may log too. That costs a further exchange, so only where they run user code."""
        self._logs_after_backward = self._runs_user_code(*_AFTER_BACKWARD_BEGINS)
        if self._runs_user_code("on_train_batch_end"):
            self.after_action[self._batch_end] = self._exchange_step

    def _runs_user_code(self, *hooks: str) -> bool:
        owners: tuple[object, ...] = (self._trainer.lightning_module, *self._trainer.callbacks)
        methods = [getattr(owner, hook) for owner in owners for hook in hooks if hasattr(owner, hook)]
        homes = [getattr(method, "__module__", None) or "" for method in methods]
        by_user = any(not home.startswith((f"{self._namespace.name}.", "rankwise.")) for home in homes)
        return bool(self._world.reduce(int(by_user), "max"))

    def _at_evaluation_step(self, stock: Callable[[int], None], step: int) -> None:
        self._sync.hold_step(step)
        stock(step)

    def _at_epoch_end(self, stock: Callable[[], None]) -> None:
        stock()
        if not self._trainer.training:
            for step, values in self._sync.exchange_held_steps().items():
                self._trainer._logger_connector.log_metrics(values, step=step)
        self._sync.exchange_epoch()
