"""The two runs, and what their outcomes mean together."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from rankwise.verify import processes
from rankwise.verify.observer import Observer
from rankwise.verify.planning import Planner
from rankwise.verify.recorder import Recorder
from rankwise.verify.reference import Reference
from rankwise.verify.request import Outcome, Report, Request
from rankwise.verify.trace import Trace

_NEVER_TRAINS = (
    "The script ended without an optimizer step under a Trainer or rankwise.connect(). Give it the arguments that make "
    "it train, after `--`. If it resumes a finished run, give it an empty output folder."
)


def verify(request: Request, progress: Callable[[str], None]) -> Report:
    processes.preload(request)
    with tempfile.TemporaryDirectory(prefix="rankwise-", dir=os.path.realpath(tempfile.gettempdir())) as scratch:
        progress(f"Training on {request.world_size} CPU ranks.")
        ranks, recorded = _run_ranks(request, scratch)
        own, checked = ranks, None
        if recorded.kind == "failed" or recorded.steps:
            progress("Training in one process.")
            own, checked = _run_reference(request, scratch, ranks)
        strategy, precision = ranks.read("plan") or (None, None)
        report = partial(
            Report,
            strategy=ranks.read("strategy") or strategy,
            world_size=request.world_size,
            precision=precision,
            steps=checked.steps if checked else 0,
            notes=list(dict.fromkeys([*ranks.notes(), *own.notes()])),
        )
    if checked is None:
        return report(verdict="undecided", message=recorded.message or _NEVER_TRAINS, details=recorded.details)
    if (difference := checked.difference) is not None:
        if any(cause.spoils_comparison for cause in difference.causes):
            message = f"The runs differ at step {difference.step}, but were not given the same work."
            return report(verdict="undecided", message=message, difference=difference)
        message = f"The ranks differ from one process at step {difference.step}."
        return report(verdict="differ", message=message, difference=difference)
    if checked.kind == "failed":
        where = "too" if recorded.kind == "failed" else "but not on the ranks"
        message = f"The script fails in one process {where}: {checked.message}"
        return report(verdict="undecided", message=message, details=checked.details)
    if recorded.kind == "failed":
        message = f"The script runs in one process, but fails on the ranks: {recorded.message}"
        return report(verdict="strategy_failed", message=message, details=recorded.details)
    if checked.kind == "undecided" or not checked.steps:
        return report(verdict="undecided", message=checked.message or f"In one process: {_NEVER_TRAINS}")
    steps = f"{checked.steps} step{'s' * (checked.steps > 1)}" + ", all that it takes" * (checked.steps < request.steps)
    message = f"The ranks agree with one process for {steps}. The gradients differ by at most {checked.largest:.0e}."
    return report(verdict="agree", message=message)


def _run_ranks(request: Request, scratch: str) -> tuple[Trace, Outcome]:
    """Each rank runs the whole script, as in training, unless the script starts ranks that share its objects."""

    def attempt(launcher: str | None) -> tuple[Trace, Outcome]:
        trace = Trace(Path(tempfile.mkdtemp(dir=scratch)))
        install = partial(_install, Planner(request=request, trace=trace, launcher=launcher), Recorder(request, trace))
        return trace, processes.run(request, trace, [{}] if launcher else processes.rank_variables(request), install)

    trace, outcome = attempt(None)
    return attempt("fork") if outcome.kind == "relaunch" else (trace, outcome)


def _run_reference(request: Request, scratch: str, ranks: Trace) -> tuple[Trace, Outcome]:
    """With the ranks' batches joined or, if the script then accumulates more of them, in smaller groups."""
    keeps_strategy = bool(ranks.read("needs-strategy"))
    parts = facts.parts if (facts := ranks.read("loader-1")) else 1
    attempts = []
    for splits in (count for count in range(1, parts + 1) if parts % count == 0):
        trace = Trace(Path(tempfile.mkdtemp(dir=scratch)))
        if keeps_strategy:
            trace.note("engine", "The strategy's config defines part of the training, so the one process used it too.")
        if splits > 1:
            trace.note("batches", "One process accumulates more batches than a rank, so it got theirs in turn.")
        planner = Planner(request=request, trace=trace, is_reference=True, keeps_strategy=keeps_strategy)
        install = partial(_install, planner, Reference(request, trace, ranks, splits=splits))
        variables = processes.rank_variables(replace(request, devices=1, num_nodes=1))
        attempts.append((trace, processes.run(request, trace, variables, install)))
        if attempts[-1][1].kind != "regroup":
            return attempts[-1]
    return attempts[0]


def _install(planner: Planner, observer: Observer) -> None:
    planner.install()
    observer.install()
