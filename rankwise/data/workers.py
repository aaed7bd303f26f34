"""Loader workers that outlast the signals which stop a job.

Schedulers signal every process, and torch takes a worker's death for a fault that ends the rank before it can save.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.context import BaseContext, ForkProcess, ForkServerProcess, SpawnProcess
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader

from rankwise.options import Options, stop_signals


def shield_workers(loader: Any, options: Options) -> None:
    """Have a DataLoader start workers that heed SIGTERM only from the loader itself, and ignore the requeue signal."""
    if not isinstance(loader, DataLoader) or not getattr(loader, "num_workers", 0) or sys.platform != "linux":
        return
    context = loader.multiprocessing_context
    if context is None or isinstance(context, _Context) or type(context).__module__ == BaseContext.__module__:
        method = (context or multiprocessing).get_start_method(allow_none=True)
        loader.multiprocessing_context = _Context(method, stop_signals(options))


class _Worker(BaseProcess):
    signals: frozenset[signal.Signals]
    inherits_mask = True

    def start(self) -> None:
        # The child inherits the mask, so it is safe from its first instruction on, in every thread.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self.signals if self.inherits_mask else ())
        self._loader_pid = os.getpid()
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, self.signals)
        threading.Thread(target=self._await_termination, name="rankwise-signals", daemon=True).start()
        super().run()

    def _await_termination(self) -> None:
        while True:
            received = signal.sigwaitinfo(self.signals)
            if received.si_signo == signal.SIGTERM and received.si_pid == self._loader_pid:
                os._exit(0)  # as torch's own handler does


class _Forked(_Worker, ForkProcess):
    pass


class _Spawned(_Worker, SpawnProcess):
    pass


class _Served(_Worker, ForkServerProcess):
    inherits_mask = False  # the mask would reach the shared fork server, and through it unrelated processes


class _Context(BaseContext):
    """A start method's context, with our workers. Without a method, it follows the default as a DataLoader does."""

    def __init__(self, method: str | None, signals: frozenset[signal.Signals]) -> None:
        self._method = method
        self._signals = signals

    def get_start_method(self, allow_none: bool = False) -> str:
        return self._method or multiprocessing.get_start_method()

    def Process(self, *args: Any, **kwargs: Any) -> _Worker:
        kinds: dict[str, type[_Worker]] = {"fork": _Forked, "spawn": _Spawned, "forkserver": _Served}
        worker = kinds[self.get_start_method()](*args, **kwargs)
        worker.signals = self._signals
        return worker
