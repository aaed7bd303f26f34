"""Ranks in new processes, which return their result to the caller."""

from __future__ import annotations

import multiprocessing
import multiprocessing.process
import os
import pickle
import signal
import sys
from abc import abstractmethod
from typing import Any

import torch

from rankwise.accelerators.cpu import end_openmp_threads
from rankwise.clusters.membership import Membership
from rankwise.diagnostics import stacks
from rankwise.errors import ConfigurationError, RankwiseError
from rankwise.launchers import fd_transfer, fork_server, history, streams, worker
from rankwise.launchers.base import Launcher, Work
from rankwise.launchers.inheritance import Inheritance
from rankwise.launchers.script import SiblingFiles
from rankwise.launchers.worker import Descriptors, WorkerSpec
from rankwise.launchers.worker_group import Process, Start, WorkerGroup
from rankwise.plan import Plan

# Importing these opens no device, so the fork server can do it once for all ranks and all launches.
_PRELOADABLE = ("lightning.pytorch", "pytorch_lightning", "rankwise.lightning.bridge")
_preloaded = ["rankwise.connector", "torch._dynamo"]  # process-wide, as the fork server is


def preload(*modules: str) -> None:
    """Have the fork server import ``modules`` too."""
    _preloaded.extend(modules)


class _Copies(Launcher):
    caller_is_rank = False

    @abstractmethod
    def _starter(self, work: Work, workers: WorkerGroup) -> Start: ...

    def launch(self, plan: Plan, work: Work) -> Any:
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            raise ConfigurationError(
                "A spawned rank imported your script, which then launched ranks again. "
                'Put the code that starts training under `if __name__ == "__main__":`.'
            )
        membership = Membership.read(os.environ)
        if membership is not None and membership.pending:
            files = SiblingFiles.read()
            return history.replay(files.history, files.spans)
        if membership is not None and plan.world_size > 1:
            raise ConfigurationError(
                f"launcher={plan.launcher!r} was planned before this process became rank "
                f"{membership.layout.topology.rank} of a job, so every rank would now start ranks of its own. "
                "Create this Trainer or strategy after the earlier one has run: it then uses the same ranks."
            )
        with WorkerGroup(plan) as workers:
            try:
                start = self._starter(work, workers)
                result = workers.run(_worker_spec(plan), start)
            except RankwiseError as error:
                history.record_failure(error)
                raise
            history.record(result)
            return fd_transfer.unpack(result)


class Spawn(_Copies):
    """Each rank is forked from a clean server process and gets a pickled copy of the work."""

    def _starter(self, work: Work, workers: WorkerGroup) -> Start:
        packed = workers.enter_context(fd_transfer.scratch_file())
        try:
            fd_transfer.pack(work, packed.fileno())
        except Exception as error:
            raise ConfigurationError(
                f"launcher='spawn' sends the model, data and callbacks to each rank, but pickling failed: {error}. "
                "Define them at the top level of a module, or use strategy='ddp' or 'ddp_fork'."
            ) from error
        sys.modules["__mp_main__"] = sys.modules["__main__"]  # the script's name in the ranks, and so in their result
        modules = [*_preloaded, *(name for name in _PRELOADABLE if name in sys.modules)]

        def start(spec: WorkerSpec, descriptors: Descriptors) -> Process:
            with fd_transfer.scratch_file() as file:
                pickle.dump(spec, file)
                file.flush()
                given = [each for each in descriptors if each is not None]
                process = fork_server.fork(modules, [file.fileno(), packed.fileno(), *given])
            if spec.layout.topology.local_rank == spec.layout.topology.local_size - 1:
                packed.close()  # its memory is free once the ranks have read it
            return process

        return start


class Fork(_Copies):
    """Each rank is a fork of the caller, so nothing needs to pickle: this works in notebooks."""

    def _starter(self, work: Work, workers: WorkerGroup) -> Start:
        if torch.cuda.is_initialized():
            raise ConfigurationError(
                "launcher='fork' cannot start ranks, because this process has already used CUDA. "
                "Restart it and keep tensors on the CPU until training starts, or use strategy='ddp' in a script."
            )
        files = streams.open_files()
        streams.flush(files)  # or each rank would write the caller's buffered text again

        def start(spec: WorkerSpec, descriptors: Descriptors) -> Process:
            end_openmp_threads()
            arguments = (spec, descriptors, work, workers.handlers, files)
            process = multiprocessing.get_context("fork").Process(target=worker.run_forked, args=arguments)
            process.start()
            return process

        return start


def _worker_spec(plan: Plan) -> WorkerSpec:
    requeue_signal = plan.options.requeue_signal
    return WorkerSpec(
        layout=plan.layout,
        env=dict(os.environ),
        script=_script(),
        inheritance=Inheritance(),
        launch_site=stacks.user_line(),
        # Kept until the rank can act on it. SIGTERM is not: it must end a rank that hangs while starting.
        held_signals=frozenset({requeue_signal} - {signal.SIGTERM} if requeue_signal else ()),
    )


def _script() -> dict[str, Any]:
    main = sys.modules["__main__"]
    found = {
        "sys_path": fork_server.search_path(),
        "sys_argv": sys.argv,
        "dir": os.getcwd(),
        "authkey": bytes(multiprocessing.current_process().authkey),  # for the caller's Manager proxies
    }
    if (spec := getattr(main, "__spec__", None)) is not None:
        return found | {"init_main_from_name": spec.name}
    first_folder: str = multiprocessing.process.ORIGINAL_DIR or ""  # type: ignore[attr-defined]
    path = os.path.join(first_folder, getattr(main, "__file__", None) or "")
    return found | {"init_main_from_path": os.path.normpath(path)} if os.path.isfile(path) else found
