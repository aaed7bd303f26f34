"""A logged value that decides something is reduced over the ranks, so that they all decide as one process would."""

import re
from collections.abc import Callable
from functools import cache

from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import Trainer

_ADDED_BY_LIGHTNING = r"(_step|_epoch)?(/dataloader_idx_\d+)?"


def install(trainer: Trainer, patches: Patches) -> None:
    @cache  # Lightning refuses a name that is logged with other arguments than the first time
    def is_monitored(name: str) -> bool:
        monitors = [getattr(callback, "monitor", None) for callback in trainer.callbacks]
        monitors += [config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
        pattern = re.compile(re.escape(name) + _ADDED_BY_LIGHTNING)
        return any(isinstance(monitor, str) and pattern.fullmatch(monitor) for monitor in monitors)

    def log(stock: Callable[..., None], fx: str, name: str, *args: object, **options: object) -> None:
        if is_monitored(name) and options["sync_dist_group"] is None:
            options |= {"sync_dist": True, "rank_zero_only": False}
        stock(fx, name, *args, **options)

    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (epoch_loop, epoch_loop.val_loop):
        patches.around(loop._results, "log", log)
