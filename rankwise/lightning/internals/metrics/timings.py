"""The summary of the timings at the end of a fit."""

from collections.abc import Callable

import torch

from rankwise.health.timings import Timer, summary
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import Trainer
from rankwise.rank_zero import rank_zero_info


def install(trainer: Trainer, timer: Timer, device: torch.device, patches: Patches) -> None:
    def run_stage(stock: Callable[[], object]) -> object:
        results = stock()
        if (run := timer.run) is not None:
            run.stop()
            if run.steps > 1 and trainer.progress_bar_callback is not None:
                rank_zero_info("%s", summary(run.timings(), device))
        return results

    patches.around(trainer, "_run_stage", run_stage)
