"""The points in a fit at which the ranks compare their replicas, besides the first step."""

from collections.abc import Callable
from typing import Any

from rankwise.diagnostics.activity import operation
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import Trainer
from rankwise.strategies import Strategy


def install(trainer: Trainer, core: Strategy, patches: Patches) -> None:
    def save_checkpoint(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if core.attached:
            with operation("save_checkpoint", sealed=True):
                core.checks.before_checkpoint()
        return save(*args, **kwargs)

    def end_epoch(end: Callable[[], None]) -> None:
        end()  # steps the schedulers that follow a metric
        core.checks.compare_replicas()

    patches.set(core, "loop", trainer)
    if core.world_size > 1:
        patches.around(trainer, "save_checkpoint", save_checkpoint)
        patches.around(trainer.fit_loop, "on_advance_end", end_epoch)
