"""A pipe whose closing ends a child, so that no process outlives its launcher, however that one dies."""

from __future__ import annotations

import os
import select
import signal
import sys
import threading
from contextlib import suppress

from rankwise.health.wire import private, signal_on_input


class ParentPipe:
    """The launcher's end. The child inherits ``far_end``."""

    def __init__(self) -> None:
        self.far_end, near_end = os.pipe()
        self._near_end = private(open(near_end, "wb", buffering=0))  # noqa: SIM115 - it lasts as long as the child

    def kill_on_close(self, pid: int) -> None:
        """The kernel does the killing, so it works while the child is stopped or still importing."""
        signal_on_input(self.far_end, pid, signal.SIGKILL)
        self.release()

    def release(self) -> None:
        os.close(self.far_end)

    def notify(self) -> None:
        with suppress(OSError, ValueError):
            self._near_end.write(b"\0")

    def close(self) -> None:
        self._near_end.close()


def die_with_parent(far_end: int) -> None:
    def die_on_close() -> None:
        os.read(far_end, 1)
        os._exit(1)

    os.set_inheritable(far_end, False)
    signal_on_input(far_end, os.getpid(), signal.SIGKILL)
    watched = select.poll()
    watched.register(far_end, select.POLLIN)
    if watched.poll(0):
        os._exit(1)
    if sys.platform != "linux":
        threading.Thread(target=die_on_close, name="rankwise-parent", daemon=True).start()
