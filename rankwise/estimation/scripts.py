"""Estimating an unchanged script, in a fork that ends at its first launch that trains."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from rankwise.connector import Flags
from rankwise.errors import ConfigurationError
from rankwise.estimation.forking import ForkedTracer, among_echoes, keep_to_first_step
from rankwise.estimation.job import Job, Variation
from rankwise.estimation.libraries import without_weights
from rankwise.estimation.rehearsal import Rehearsal
from rankwise.estimation.report import Estimate, gpus_here, job_for, report
from rankwise.estimation.weightless import Weightless
from rankwise.plan import Plan
from rankwise.strategies import Strategy
from rankwise.verify import processes
from rankwise.verify.planning import take_over
from rankwise.verify.request import Outcome, Request
from rankwise.verify.trace import Trace as Mailbox

T = TypeVar("T")
_NEVER_TRAINS = (
    "The script ended without training under a Trainer or rankwise.connect(). Give it the arguments that make it "
    "train, after `--`."
)


def estimate_script(
    command: tuple[str, ...], *, is_module: bool, flags: dict[str, Any], memory: int | None
) -> Estimate:
    """``flags`` are the arguments of ``rankwise.connect`` that replace the script's."""
    request = Request(
        command=command, is_module=is_module, steps=1, tolerance=None, devices=1, num_nodes=1, flags=flags
    )
    gpus = gpus_here()
    job_for(_with(Flags(), flags), memory, gpus)  # so that a bad flag shows before the script runs
    processes.preload(request)
    with tempfile.TemporaryDirectory(prefix="rankwise-", dir=os.path.realpath(tempfile.gettempdir())) as scratch:
        mailbox = Mailbox(Path(tempfile.mkdtemp(dir=scratch)))
        outcome = processes.run(request, mailbox, [{}], _Run(flags, memory, gpus, mailbox).install)
        estimate: Estimate | None = mailbox.read("estimate")
    if estimate is None:
        message = outcome.message.removeprefix("rankwise.errors.ConfigurationError: ") or _NEVER_TRAINS
        raise ConfigurationError(f"{message}\n{outcome.details}".rstrip())
    return estimate


def _with(flags: Flags, overrides: Mapping[str, Any]) -> Flags:
    own = {name: value for name, value in overrides.items() if hasattr(flags, name)}
    options = {name: value for name, value in overrides.items() if name not in own}
    return replace(flags, **own, options={**flags.options, **options})


@dataclass
class _Run:
    flags: dict[str, Any]
    memory: int | None
    gpus: dict[str, int]
    mailbox: Mailbox
    _for_good: ExitStack = field(default_factory=ExitStack)

    def install(self) -> None:
        keep_to_first_step()
        take_over(self.flags, self._choose, self.fail)
        self._mode = self._for_good.enter_context(without_weights())

    def _choose(self, stock: object, flags: Flags, *_: object) -> tuple[Strategy, Plan]:
        flags = _with(flags, self.flags)
        strategy = _Estimating(job_for(flags, self.memory, self.gpus), self._mode, self, flags.strategy)
        return strategy, strategy.own_plan()

    def fail(self, message: str) -> NoReturn:
        self.mailbox.end(Outcome(kind="failed", message=message))


class _Estimating(Rehearsal):
    """What the script gets in place of its own strategy."""

    def __init__(self, job: Job, mode: Weightless, run: _Run, own: str | Strategy) -> None:
        super().__init__(job, mode, Variation())
        self._run, self._own = run, own

    def _launching(self) -> NoReturn:
        self._run.fail(
            "The script calls fabric.launch() without a function, which leaves nothing to trace. Put the loop in a "
            "function, and call fabric.launch(train)."
        )

    def launch(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        def work(strategy: Strategy) -> T:
            return function(strategy, *args, **kwargs)

        run, tracer = self._run, cache(ForkedTracer(self, work, self.job, self.mode).__call__)
        try:
            if tracer(Variation()).trains:
                run.mailbox.write("estimate", report(tracer, self.job, self._own, alone="strategy" in run.flags))
                run.mailbox.end(Outcome(kind="finished"))
        except ConfigurationError as error:  # before the script can catch it
            run.fail(str(error))
        result: T = self.play(partial(among_echoes, work))  # it may go on to train
        return result
