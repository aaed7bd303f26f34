"""The Tuner, where the ranks are other processes than its caller."""

from collections.abc import Callable
from typing import Any

from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import Trainer


def is_tuning(trainer: Trainer) -> bool:
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def end_in_rank(trainer: Trainer, namespace: Namespace, patches: Patches) -> None:
    """The Tuner ends a run by raising. Lightning catches that in the caller, which a rank has to do for itself."""

    def run(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
        try:
            return stock(*args, **kwargs)
        except namespace.tuner_exit:
            namespace.module("trainer.call")._call_teardown_hook(trainer)
            trainer._teardown()
            trainer.state.status = namespace.module("trainer.states").TrainerStatus.FINISHED
            trainer.state.stage = None
            return None

    patches.around(trainer, "_run", run)


def results_of(trainer: Trainer, namespace: Namespace) -> dict[str, Any]:
    """What the finders among the callbacks found, by their state keys. They keep it out of their state."""
    stock = namespace.module("callbacks")
    results = {}
    for callback in trainer.callbacks:
        if isinstance(callback, stock.LearningRateFinder):
            results[callback.state_key] = callback.optimal_lr
        elif isinstance(callback, stock.BatchSizeFinder):
            results[callback.state_key] = callback.optimal_batch_size
    return results


def apply_results(trainer: Trainer, namespace: Namespace, results: dict[str, Any]) -> None:
    module = trainer.lightning_module
    set_attribute = namespace.module("utilities.parsing").lightning_setattr
    callback: Any
    for callback in trainer.callbacks:
        if (found := results.get(callback.state_key)) is None:
            continue
        if isinstance(callback, namespace.module("callbacks").BatchSizeFinder):
            callback.optimal_batch_size = found
            set_attribute(module, callback._batch_arg_name, found)
            continue
        callback.optimal_lr = found
        if callback._update_attr and (rate := found.suggestion()) is not None:
            name = namespace.module("tuner.lr_finder")._determine_lr_attr_name(module, callback._attr_name)
            set_attribute(module, name, rate)
