"""The Trainer and Fabric for projects that import ``pytorch_lightning`` or ``lightning_fabric``."""

import lightning_fabric
import pytorch_lightning as pl

from rankwise.lightning.drop_in import DropIn, drop_in
from rankwise.lightning.fabric.drop_in import DropInFabric
from rankwise.lightning.timings import LogsTimings

__all__ = ["Fabric", "TimingsMonitor", "Trainer"]


@drop_in
class Trainer(DropIn, pl.Trainer):
    """pytorch_lightning's Trainer, resolved by rankwise.

    It takes Lightning's flags, ``cluster`` and the fields of ``rankwise.options.Options``.
    """


class TimingsMonitor(LogsTimings, pl.Callback):
    """Sends the job's speed, its shares of time and its peak memory to the Trainer's loggers, as ``timings/...``."""


class Fabric(DropInFabric, lightning_fabric.Fabric):  # type: ignore[misc]
    """lightning_fabric's Fabric, resolved by rankwise. It takes the arguments of ``rankwise.Fabric``."""
