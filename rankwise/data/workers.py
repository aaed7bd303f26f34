"""Loader workers that outlast the signals which stop a job.

Schedulers signal every process, and torch takes a worker's death for a fault that ends the rank before it can save.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from multiprocessing.context import BaseContext, ForkProcess, ForkServerProcess, SpawnProcess
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling

from rankwise.data.compat import BORROWED
from rankwise.options import Options, stop_signals


def shield_workers(loader: Iterable[Any], options: Options) -> None:
    """Have a DataLoader start workers that outlast SIGTERM and the requeue signal, and still obey the loader."""
    if not isinstance(loader, DataLoader) or not getattr(loader, "num_workers", 0) or sys.platform != "linux":
        return
    BORROWED.require()
    context = loader.multiprocessing_context
    if context is None or isinstance(context, _Context) or type(context).__module__ == BaseContext.__module__:
        method = (context or multiprocessing).get_start_method(allow_none=True)
        loader.multiprocessing_context = _Context(method, stop_signals(options))


class _Worker(BaseProcess):
    """Handles the signals, and does not block or ignore them: the programs that it starts would inherit that."""

    signals: frozenset[signal.Signals]
    inherits_mask = True

    def start(self) -> None:
        self._orders, own_end = multiprocessing.Pipe(duplex=False)
        # The child inherits the mask, so it is safe from its first instruction on.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self.signals if self.inherits_mask else ())
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self._orders.close()

        def terminate() -> None:
            with suppress(OSError):
                own_end.send_bytes(b"end")

        # A handler cannot tell who sent a SIGTERM. multiprocessing's exit handler goes past Process.terminate.
        vars(self)["_popen"].terminate = terminate

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, self.signals)
        threading.Thread(target=self._await_termination, name="rankwise-termination", daemon=True).start()
        torchs = signal_handling._set_worker_signal_handlers  # type: ignore[attr-defined]

        def set_handlers() -> None:
            torchs()
            for number in self.signals:
                signal.signal(number, partial(_outlast, os.getpid()))
                signal.siginterrupt(number, False)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self.signals)

        # In this worker alone. torch sets its handlers after run() has begun, and offers no hook that follows.
        vars(signal_handling)["_set_worker_signal_handlers"] = set_handlers
        super().run()

    def _await_termination(self) -> None:
        with suppress(EOFError):  # the loader's process has died, which torch notices itself
            self._orders.recv_bytes()
            os._exit(0)  # as torch's own handler does


def _outlast(worker: int, number: int, frame: FrameType | None) -> None:
    if os.getpid() != worker:  # a fork that the data set made
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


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
