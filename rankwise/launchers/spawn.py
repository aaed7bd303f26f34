"""Ranks in new processes, which return their result to the caller."""

from __future__ import annotations

import io
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from rankwise.collectives.rendezvous import Seat, reserve
from rankwise.errors import ConfigurationError, RankFailedError
from rankwise.launchers.base import Launcher, Work
from rankwise.launchers.inheritance import Inheritance
from rankwise.plan import Plan

# Importing these opens no device, so the fork server can do it once for all ranks and all launches.
_PRELOADABLE = ("lightning.pytorch", "pytorch_lightning")
_preloaded = ["rankwise.connector", "torch._dynamo"]


def preload(*modules: str) -> None:
    """Have the fork server import ``modules`` too. Works until the first spawn."""
    _preloaded.extend(modules)


class Spawn(Launcher):
    """Each rank is forked from a clean server process and gets a pickled copy of the work."""

    caller_is_rank = False

    def launch(self, plan: Plan, work: Work) -> Any:
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            raise ConfigurationError(
                "A spawned rank imported your script, which then launched ranks again. "
                'Put the code that starts training under `if __name__ == "__main__":`.'
            )
        try:
            pickled = _PickledWork(_dumps(work))
        except Exception as error:
            raise ConfigurationError(
                f"launcher='spawn' sends the model, data and callbacks to each rank, but pickling failed: {error}. "
                "Define them at the top level of a module, or use strategy='ddp' or 'ddp_fork'."
            ) from error
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([*_preloaded, *(name for name in _PRELOADABLE if name in sys.modules)])
        return _run_ranks(context.Process, plan, pickled)


class Fork(Launcher):
    """Each rank is a fork of the caller, so nothing needs to pickle: this works in notebooks."""

    caller_is_rank = False

    def launch(self, plan: Plan, work: Work) -> Any:
        if torch.cuda.is_initialized():
            raise ConfigurationError(
                "launcher='fork' cannot start ranks, because this process has already used CUDA. "
                "Restart it and keep tensors on the CPU until training starts, or use strategy='ddp' in a script."
            )
        return _run_ranks(multiprocessing.get_context("fork").Process, plan, work)


class _PickledWork:
    """Copies tensors. multiprocessing's own pickler would make the ranks share them, weights included."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __call__(self, seat: Seat) -> Any:
        work, self._data = _loads(self._data), b""
        return work(seat)


def _run_ranks(make_process: Callable[..., Any], plan: Plan, work: Work) -> Any:
    first = reserve(plan.layout)
    inheritance = Inheritance.capture()
    processes: dict[Connection, tuple[int, Any]] = {}
    results = {}
    try:
        for local_rank in range(first.layout.topology.local_size):
            layout = replace(first.layout, topology=first.layout.topology.sibling(local_rank))
            seat = first if local_rank == 0 else Seat(layout)
            receiver, sender = multiprocessing.Pipe(duplex=False)
            process = make_process(target=_rank_main, args=(work, seat, inheritance, sender))
            process.start()
            sender.close()
            processes[receiver] = (layout.topology.rank, process)
        while pending := [receiver for receiver, (rank, _) in processes.items() if rank not in results]:
            for ready in wait(pending):
                assert isinstance(ready, Connection)
                rank, process = processes[ready]
                try:
                    failure, results[rank] = _loads(ready.recv_bytes())
                except EOFError:
                    process.join()
                    failure = f"it ended with status {process.exitcode}"
                if failure:
                    raise RankFailedError(f"rank {rank} failed:\n{failure}", rank)
    finally:
        if first.listener:
            first.listener.close()
        for _, process in processes.values():
            process.kill()
            process.join()
    return results[first.layout.topology.rank]


def _rank_main(work: Work, seat: Seat, inheritance: Inheritance, sender: Connection) -> None:
    try:
        inheritance.restore()
        result = work(seat)
        message = _dumps((None, result if seat.layout.topology.local_rank == 0 else None))
    except BaseException:
        message = _dumps((traceback.format_exc(), None))
    sys.stdout.flush()
    sys.stderr.flush()
    sender.send_bytes(message)
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(0)


def _dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _loads(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
