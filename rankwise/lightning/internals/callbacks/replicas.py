"""The points in a fit at which the ranks compare their replicas, besides the first step."""

from collections.abc import Callable
from typing import Protocol

from rankwise.diagnostics.activity import operation
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import Trainer


class Checks(Protocol):
    def before_checkpoint(self) -> None: ...

    def compare_replicas(self) -> None: ...


class Replicas(Protocol):
    attached: bool

    @property
    def checks(self) -> Checks:
        """Exists while a model is attached."""


def install(trainer: Trainer, replicas: Replicas, patches: Patches) -> None:
    def save_checkpoint(save: Callable[..., None], *args: object, **kwargs: object) -> None:
        if replicas.attached:
            with operation("save_checkpoint", sealed=True):
                replicas.checks.before_checkpoint()
        return save(*args, **kwargs)

    def end_epoch(end: Callable[[], None]) -> None:
        end()  # steps the schedulers that follow a metric
        replicas.checks.compare_replicas()

    patches.around(trainer, "save_checkpoint", save_checkpoint)
    patches.around(trainer.fit_loop, "on_advance_end", end_epoch)
