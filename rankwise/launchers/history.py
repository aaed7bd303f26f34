"""The results of a script's spawn and fork launches, for ranks that later run that script again.

Those ranks must come to the same state as their leader, and must not train a second time to get there.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
from dataclasses import dataclass, field
from functools import lru_cache
from typing import IO, Any

from rankwise.clusters.membership import hydra_folder
from rankwise.errors import ConfigurationError
from rankwise.launchers import fd_transfer

_MOST_BYTES = 2**30
_MOST_LAUNCHES = 100


@dataclass
class Failure:
    error: BaseException


@dataclass
class History:
    replayed: int = 0
    file: IO[bytes] | None = None
    spans: list[tuple[int, int]] = field(default_factory=list)
    is_complete: bool = True


_lock = threading.Lock()


def current() -> History:
    return _history_of(os.getpid(), hydra_folder())


@lru_cache(maxsize=1)  # a script has one history, whichever of its strategies launch
def _history_of(process: int, sweep_job: str | None) -> History:
    return History()


def record(descriptor: int) -> None:
    """Keep a packed result on disk. Most scripts never need it, so past a limit, or on a full disk, keep nothing."""
    with _lock:
        history, size = current(), os.fstat(descriptor).st_size
        start = history.spans[-1][1] if history.spans else 0
        if history.is_complete and start + size <= _MOST_BYTES and len(history.spans) < _MOST_LAUNCHES:
            try:
                history.file = history.file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - for the process's life
                shutil.copyfileobj(fd_transfer.Window(descriptor, 0, size), history.file, 2**20)
                if history.file.tell() == start + size:
                    history.spans.append((start, start + size))
                    return
            except OSError:
                pass
        if history.file is not None:
            history.file.close()
        history.file, history.spans, history.is_complete = None, [], False


def record_failure(error: BaseException) -> None:
    with fd_transfer.scratch_file() as file:
        fd_transfer.pack(Failure(error), file.fileno())
        record(file.fileno())


def for_siblings() -> tuple[int | None, list[tuple[int, int]]]:
    history = current()
    if not history.is_complete:
        raise ConfigurationError(
            "This strategy starts its ranks by running the script again, and hands them the results of the spawned "
            f"jobs that came before. Those were too many or too large to keep (at most {_MOST_LAUNCHES}, and 1 GiB "
            "in the temporary folder). Pass launcher='spawn' here too."
        )
    return None if history.file is None else history.file.fileno(), history.spans


def replay(descriptor: int | None, spans: list[tuple[int, int]]) -> Any:
    index = current().replayed
    current().replayed += 1
    if descriptor is None or index >= len(spans):
        raise ConfigurationError(
            "This rank runs the script again, and came to a spawn or fork that the first rank never made. "
            "The script must make the same launches on every rank."
        )
    result = fd_transfer.unpack(descriptor, spans[index])
    if isinstance(result, Failure):
        raise result.error
    return result
