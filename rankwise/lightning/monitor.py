"""``rankwise.TimingsMonitor``."""

import lightning.pytorch as pl

from rankwise.lightning.timings import LogsTimings


class TimingsMonitor(LogsTimings, pl.Callback):
    """Sends the job's speed, its shares of time and its peak memory to the Trainer's loggers, as ``timings/...``."""
