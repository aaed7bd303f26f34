"""Letting gloo's worker threads finish before Python shuts down."""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path

_PATIENCE_SECONDS = 5.0


def await_idle_workers() -> None:
    """A worker frees a collective's tensors after the call has returned, and needs the GIL for that.

    If Python is shutting down by then, the process aborts. Destroying the group does not stop its workers while a
    strategy, a DDP module or the user still refers to it.
    """
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.001)  # first, since a worker that waits for the GIL looks idle
        if not any(map(_is_running_worker, Path("/proc/self/task").glob("*"))):
            return


def _is_running_worker(thread: Path) -> bool:
    with suppress(OSError):  # the thread has ended
        return b"(pt_gloo_runloop) R" in (thread / "stat").read_bytes()
    return False
