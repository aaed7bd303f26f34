"""The points in a fit at which the ranks compare their replicas, besides the first step."""

from collections.abc import Callable

from rankwise.diagnostics.activity import operation
from rankwise.lightning.internals.engine_view import EngineView
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import Trainer


def install(trainer: Trainer, engine: EngineView, patches: Patches) -> None:
    def save_checkpoint(save: Callable[..., None], *args: object, **kwargs: object) -> None:
        if engine.attached:
            with operation("save_checkpoint", sealed=True):
                engine.checks.before_checkpoint()
        return save(*args, **kwargs)

    def end_epoch(end: Callable[[], None]) -> None:
        end()  # steps the schedulers that follow a metric
        engine.checks.compare_replicas()

    patches.around(trainer, "save_checkpoint", save_checkpoint)
    patches.around(trainer.fit_loop, "on_advance_end", end_epoch)
