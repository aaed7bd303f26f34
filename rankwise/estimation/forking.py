"""Tracing a launch in a fork, so that its model, loaders, generators and files stay as they are."""

from __future__ import annotations

import gc
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from rankwise.collectives.rank_order import note_joined
from rankwise.data.purpose import Purpose
from rankwise.data.reader import Reader
from rankwise.errors import ConfigurationError
from rankwise.estimation.job import Job, Variation
from rankwise.estimation.libraries import without_weights
from rankwise.estimation.recording import Trace
from rankwise.estimation.rehearsal import Rehearsal
from rankwise.estimation.weightless import Weightless
from rankwise.lightning.internals.namespace import NAMESPACES, Namespace
from rankwise.plan import Plan
from rankwise.strategies import Strategy
from rankwise.verify import trace as mail
from rankwise.verify.isolation import isolate
from rankwise.verify.patching import around, on_import
from rankwise.verify.processes import failure


def turn_into(strategy: Strategy, engine: Strategy, plan: Plan) -> None:
    """In place, because the user's code and each part of a Trainer's bridge hold this very object."""
    catches_signals = strategy.catches_signals
    strategy.__class__ = type(engine)
    strategy.__dict__ = dict(vars(engine))
    strategy.bind(plan)
    strategy.catches_signals = catches_signals


@dataclass(frozen=True)
class ForkedTracer:
    strategy: Strategy
    work: Callable[[Strategy], object]
    job: Job
    mode: Weightless | None = None
    """Set where this process is itself isolated, and has no weights."""

    def __call__(self, variation: Variation) -> Trace:
        sys.stdout.flush()
        sys.stderr.flush()
        with tempfile.TemporaryDirectory(prefix="rankwise-", dir=os.path.realpath(tempfile.gettempdir())) as scratch:
            folder = mail.Trace(Path(scratch))
            if not (child := os.fork()):
                try:
                    folder.write("trace", self._trace(variation, folder.folder))
                except BaseException as error:
                    outcome = failure(error)
                    folder.write("failure", f"{outcome.message}\n{outcome.details}".rstrip())
                finally:
                    os._exit(0)
            try:
                status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            finally:
                with suppress(OSError):
                    os.killpg(child, signal.SIGKILL)  # with its loaders' workers
            trace: Trace | None = folder.read("trace")
            if trace is None:
                cause = folder.read("failure") or f"its process ended with status {status}"
                raise ConfigurationError(f"The job fails before its first step when it runs without weights: {cause}")
        return trace

    def _trace(self, variation: Variation, scratch: Path) -> Trace:
        os.setpgid(0, 0)
        gc.freeze()  # or the first collection copies every inherited page
        torch.set_num_threads(1)  # OpenMP's threads stayed behind
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in range(3):
            os.dup2(nowhere, descriptor)
        sys.stdout = sys.stderr = open(nowhere, "w", encoding="utf-8", errors="replace")  # noqa: SIM115
        if self.mode is None:
            isolate(scratch, scratch)
            keep_to_first_step()
        with without_weights() if self.mode is None else nullcontext(self.mode) as mode:
            rehearsal: Any = Rehearsal(self.job, mode, variation)
            turn_into(self.strategy, rehearsal, rehearsal.own_plan())
            rehearsal = self.strategy
            trace: Trace = rehearsal.trace(partial(among_echoes, self.work))
            return trace


def among_echoes(work: Callable[[Strategy], Any], strategy: Strategy) -> Any:
    """For code that calls ``torch.distributed`` itself. A group that was inherited is the parent's to use."""
    import_module("torch.distributed._tools.fake_collectives")
    store = import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
    dist.group.WORLD = None
    dist.init_process_group("fake", store=store, rank=0, world_size=strategy.world_size)
    note_joined(strategy.collective, strategy.topology)
    return work(strategy)


def keep_to_first_step() -> None:
    """For the rest of this process: no GPU, no resuming in a Trainer, and as little evaluation as a loop allows."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    around(torch.cuda, "is_available", lambda _: False)  # a parent that has asked already leaves its answer behind
    around(Reader, "__iter__", _first_if_evaluating)
    for namespace in NAMESPACES:
        on_import(f"{namespace.name}.trainer.trainer", partial(_shorten_runs, namespace))


def _first_if_evaluating(start: Callable[[Reader], Any], reader: Reader) -> Any:
    return start(reader) if reader.purpose is Purpose.TRAIN else islice(start(reader), 1)


def _shorten_runs(namespace: Namespace, module: ModuleType) -> None:
    def run(stock: Callable[..., Any], trainer: Any, model: object, *args: Any, **kwargs: Any) -> Any:
        trainer.loggers = trainer.loggers  # isolate() has made the setter replace them
        trainer.strategy.accelerator = namespace.accelerator("cpu")
        trainer.num_sanity_val_steps = 0
        return stock(trainer, model)

    around(module.Trainer, "_run", run)
