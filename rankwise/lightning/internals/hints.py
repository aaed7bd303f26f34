"""Lightning's warnings that are false under rankwise."""

import re
import warnings
from contextlib import suppress
from typing import cast

from rankwise.context import RankContext
from rankwise.lightning.internals.patches import Patches


def silence_false_ones(context: RankContext, patches: Patches) -> None:
    # We start the ranks of one node ourselves, and refuse a job of several that lacks srun.
    beginnings = ["The `srun` command is available on your system but is not used"]
    if context.world_size == 1:  # Lightning takes any process group for several devices, and drops sync_dist on one
        beginnings.append("It is recommended to use `self.log(")
    if context.options.shard_streams:  # which divides a stream among the loader's workers too
        beginnings.append("Your `IterableDataset` has `__len__` defined")
    # Not catch_warnings, which would also take back the filters that hooks add.
    warnings.filterwarnings("ignore", "|".join(map(re.escape, beginnings)))
    patches.callback(_remove, warnings.filters[0])


def _remove(entry: object) -> None:
    with suppress(ValueError):  # somebody has reset the filters
        cast(list[object], warnings.filters).remove(entry)
