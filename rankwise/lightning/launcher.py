"""Running one of the Trainer's calls on every rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rankwise.lightning.internals import ecosystem, optimization, outcome
from rankwise.lightning.internals.adjustments import adjusted
from rankwise.strategies import Strategy

if TYPE_CHECKING:
    from rankwise.lightning.bridge import Bridge


class TrainerLauncher:
    """Lightning hands every fit, validate, test and predict to this, on one device too."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any, **kwargs: Any) -> Any:
        core = self._bridge.core
        core.check_workload(optimization.workload_of(trainer, self._bridge.lightning_module))
        ecosystem.check(trainer, self._bridge)
        if core.make_launcher().caller_is_rank:
            return core.launch(_run, trainer, function, args, kwargs)
        outcome.settle_log_folders(trainer)
        report = core.launch(_run_and_report, trainer, function, args, kwargs)
        assert report is not None  # a launch returns the result of the node's first rank, which reports
        return report.apply_to(trainer)


def _run(core: Strategy, trainer: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    bridge = trainer.strategy
    bridge.namespace.share_rank(core)
    with adjusted(trainer, bridge):
        try:
            return function(*args, **kwargs)
        except bridge.namespace.tuner_exit:
            bridge.teardown()  # the Tuner ends a run by raising, which is no failure
            raise


def _run_and_report(
    core: Strategy, trainer: Any, function: Callable[..., Any], args: Any, kwargs: Any
) -> outcome.Outcome | None:
    shapes = outcome.shapes_of(trainer.lightning_module)
    try:
        result = _run(core, trainer, function, args, kwargs)
    except BaseException as error:
        outcome.interrupt(trainer, error)
        raise
    return outcome.Outcome.collect(trainer, result, shapes)
