"""Doing things once a job, also before any process group exists."""

import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# Innermost launcher first: torchrun or mpirun inside srun leaves SLURM's variables describing its agents.
_RANK_VARIABLES = (
    "RANK",
    "HOROVOD_RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "SLURM_PROCID",
    "JSM_NAMESPACE_RANK",
)

_replica = threading.local()  # XLA replicas may be threads of one process


class RankwiseDeprecationWarning(FutureWarning):
    """An old spelling that still works. A FutureWarning, so that Python shows it by default."""


class _StandardError(logging.Handler):
    """Prints only while the application has set up no logging of its own, so that nothing appears twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if not any(handler.level <= record.levelno for handler in logging.getLogger().handlers):
            print(self.format(record), file=sys.stderr, flush=True)


log = logging.getLogger("rankwise")
log.addHandler(_StandardError())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def rank_in(env: Mapping[str, str]) -> int:
    """The rank that a launcher's variables give. Where they only rule out rank zero, some positive number."""
    for name in _RANK_VARIABLES:
        with suppress(KeyError, ValueError):  # the connector reports a malformed value; logging must not fail
            return int(env[name])
    return sum(int(env[name]) for name in ("NODE_RANK", "LOCAL_RANK") if env.get(name, "").isdecimal())


def current_rank() -> int:
    rank: int | None = getattr(_replica, "rank", None)
    return rank_in(os.environ) if rank is None else rank


def set_thread_rank(rank: int | None) -> None:
    """Give the calling thread a rank of its own, for launchers whose replicas are threads."""
    _replica.rank = rank


def rank_zero_only(function: Callable[P, T], default: T | None = None) -> Callable[P, T | None]:
    """Make ``function`` run on rank zero alone. The other ranks get ``default``."""

    @wraps(function)
    def on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return function(*args, **kwargs) if current_rank() == 0 else default

    return on_rank_zero


def rank_zero_debug(message: object, *args: Any, stacklevel: int = 1, **kwargs: Any) -> None:
    """Log ``message % args`` at DEBUG level on rank zero."""
    if current_rank() == 0:
        log.debug(message, *args, stacklevel=stacklevel + 1, **kwargs)


def rank_zero_info(message: object, *args: Any, stacklevel: int = 1, **kwargs: Any) -> None:
    """Log ``message % args`` at INFO level on rank zero."""
    if current_rank() == 0:
        log.info(message, *args, stacklevel=stacklevel + 1, **kwargs)


def rank_zero_warn(
    message: str | Warning, *args: Any, category: type[Warning] = UserWarning, stacklevel: int = 1
) -> None:
    """Issue ``message % args`` as a Python warning on rank zero."""
    if current_rank() == 0:
        warnings.warn(str(message) % args if args else message, category, stacklevel=stacklevel + 1)


def rank_zero_deprecation(message: str | Warning, *args: Any, stacklevel: int = 1) -> None:
    """Issue ``message % args`` as a deprecation warning on rank zero."""
    rank_zero_warn(message, *args, category=RankwiseDeprecationWarning, stacklevel=stacklevel + 1)
