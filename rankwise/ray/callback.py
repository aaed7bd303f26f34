"""The callback that ties a Trainer to Ray Train."""

from __future__ import annotations

import sys
from typing import Any

from lightning.pytorch import Callback

from rankwise.lightning.ray_reporting import Reporter


class ReportCallback(Reporter, Callback):  # type: ignore[misc]  # our hooks take a narrower Trainer
    """Reports metrics and checkpoints to Ray Train, resumes from them, and saves when Ray announces a preemption.

    Args:
        every_n_epochs: Report at the end of every so many epochs. None for never.
        every_n_train_steps: Report after every so many optimizer steps too.
        save_checkpoints: False reports metrics alone.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> ReportCallback:
        return super().__new__(_for_both_packages(cls) if "pytorch_lightning" in sys.modules else cls)


def _for_both_packages(kind: type[ReportCallback]) -> type[ReportCallback]:
    """Each of Lightning's two packages takes only its own callbacks, and importing the second takes a while."""
    other = sys.modules["pytorch_lightning"].Callback
    return kind if issubclass(kind, other) else type(kind.__name__, (kind, other), {})
