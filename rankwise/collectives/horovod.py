"""Waiting for Horovod. Here, among the collectives, the watchdog counts it as communication."""

import time
from types import ModuleType

from rankwise.diagnostics.activity import waiting

_POLL_SECONDS = 1e-4


@waiting
def wait_for(hvd: ModuleType, handle: int) -> None:
    # Horovod's own wait spins on a core that its background thread needs, and lets no signal handler run.
    while not hvd.poll(handle):
        time.sleep(_POLL_SECONDS)
    hvd.synchronize(handle)
