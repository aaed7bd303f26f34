"""The options that every strategy takes."""

from __future__ import annotations

import math
import os
import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any

from rankwise.errors import ConfigurationError, suggest

DEFAULT_TIMEOUT_SECONDS = 30 * 60.0
DEFAULT_REPORT_SECONDS = 60.0
_FORMATS = ("single", "sharded")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Given to a strategy's constructor, to ``rankwise.connect`` or to ``rankwise.Trainer``."""

    launcher: str | None = None
    """How ranks start: a registered name, such as "spawn". By default, the strategy's first choice."""
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    """Seconds that ranks wait for each other before the job ends. By default ``RANKWISE_TIMEOUT``, else 30 minutes."""
    report_after: float = DEFAULT_REPORT_SECONDS
    """Seconds of waiting before the watchdog says who is missing. By default ``RANKWISE_REPORT_AFTER``, else 60."""
    process_group_backend: str | None = None
    """torch.distributed's back end. By default, the accelerator's."""
    gpu_memory_limit: float | None = None
    """The fraction of its GPU's memory that each process may allocate."""
    memory_limit: int | str | None = None
    """The memory of one device that ``strategy="auto_fit"`` plans for, in bytes or as in "80GiB". By default, all."""
    use_distributed_sampler: bool = True
    """Split loaders over the ranks."""
    global_batch_size: int | None = None
    """The rows of each optimizer step, on any number of ranks. ``batch_size`` is then the most a rank takes at once."""
    micro_batch_size: int | None = None
    """Under ``global_batch_size``, the most rows that a rank takes at once, if that is less than ``batch_size``."""
    exact_eval: bool = True
    """Count each evaluation sample once. False pads instead."""
    exact_lists: bool = False
    """Take back what a filler batch appends to the lists of a LightningModule or a callback. False warns instead."""
    gather_predictions: bool = True
    """Give every rank all predictions. False keeps each rank's own."""
    shard_streams: bool = False
    """Split an ``IterableDataset`` over the ranks too."""
    checkpoint_format: str = "single"
    """ "single" for one ordinary file, or "sharded" for a directory that all ranks write."""
    requeue_signal: signal.Signals | None = signal.SIGUSR1
    """The signal that makes a job save and requeue itself. None turns requeueing off."""
    max_restarts: int = 0
    """How often a remote launcher restarts the job from its newest checkpoint when it loses a worker."""
    min_nodes: int | None = None
    """The fewest nodes with which ``launcher="ray"`` starts or goes on. By default, ``num_nodes``."""
    shared_memory: bool = True
    """Reduce CPU tensors through shared memory when all ranks are on one host."""
    fused_optimizer: bool = True
    """Use torch's fused Adam and AdamW kernels where they are known to be right."""
    check_replicas: bool = True
    """Compare the ranks' weights and optimizer settings now and then, and end the job if they differ."""
    timeline: str | None = None
    """A file to which rank zero writes all ranks' steps and waits when training ends, for Perfetto."""

    @classmethod
    def parse(cls, given: Mapping[str, Any], env: Mapping[str, str]) -> Options:
        """Check what a user gave, and fill in the rest from ``env`` and the defaults."""
        defaults = {option.name: option.default for option in fields(cls)}
        values = dict(given)
        for name, value in given.items():
            if name not in defaults:
                raise ConfigurationError(f"{name}={value!r} is not a known option. {suggest(name, defaults)}")
            if isinstance(defaults[name], bool) and not isinstance(value, bool):
                raise ConfigurationError(f"{name}={value!r} is not a boolean. Pass True or False.")
        if (kind := given.get("checkpoint_format", "single")) not in _FORMATS:
            raise ConfigurationError(f"checkpoint_format={kind!r} is not known. {suggest(str(kind), _FORMATS)}")
        for name, variable in (("timeout", "RANKWISE_TIMEOUT"), ("report_after", "RANKWISE_REPORT_AFTER")):
            if values.get(name) is not None:
                values[name] = _seconds(name, values[name])
            else:
                values[name] = _seconds(variable, env.get(variable) or defaults[name])
        if values.get("requeue_signal") is not None:
            values["requeue_signal"] = _catchable_signal(values["requeue_signal"])
        for name, least in (("max_restarts", 0), ("min_nodes", 1), ("global_batch_size", 1), ("micro_batch_size", 1)):
            count = values.get(name, defaults[name])
            if count is not defaults[name] and (type(count) is not int or count < least):
                raise ConfigurationError(f"{name}={count!r} is not a count. Pass a whole number from {least} up.")
        if values.get("memory_limit") is not None:
            values["memory_limit"] = memory_in_bytes("memory_limit", values["memory_limit"])
        limit = values.get("gpu_memory_limit")
        if limit is not None and (isinstance(limit, bool) or not isinstance(limit, int | float) or not 0 < limit <= 1):
            raise ConfigurationError(
                f"gpu_memory_limit={limit!r} is not a fraction of the GPU's memory. Pass a number above 0, up to 1."
            )
        if (path := values.get("timeline")) is not None:
            if not (isinstance(path, str | os.PathLike) and os.fspath(path)):
                raise ConfigurationError(f"timeline={path!r} is not a path. Name a file, such as 'timeline.json'.")
            values["timeline"] = os.fspath(path)
        return cls(**values)


def stop_signals(options: Options) -> frozenset[signal.Signals]:
    return frozenset({signal.SIGTERM, options.requeue_signal or signal.SIGTERM})


def memory_in_bytes(name: str, value: object) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?) *(?:([kmgt])(i?))?b?", str(value).strip().lower())
    size = match and float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    if not size or size < 1024:
        raise ConfigurationError(f"{name}={value!r} is not a device's memory. Give bytes, or a unit, as in '80GiB'.")
    return int(size)


def _seconds(name: str, value: Any) -> float:
    try:
        seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if isinstance(value, bool) or not 0 < seconds < 1e9:
        raise ConfigurationError(
            f"{name}={value!r} is not a usable time. Give seconds above 0 and below 1e9, as in 1800."
        )
    return seconds


def _catchable_signal(value: Any) -> signal.Signals:
    try:
        named = isinstance(value, str)
        chosen = signal.Signals["SIG" + value.upper().removeprefix("SIG")] if named else signal.Signals(value)
    except (KeyError, ValueError):
        chosen = None
    if chosen is None or chosen.name in ("SIGKILL", "SIGSTOP"):
        raise ConfigurationError(
            f"requeue_signal={value!r} is not a signal that can be caught. Pass one like 'SIGUSR1'."
        )
    return chosen
