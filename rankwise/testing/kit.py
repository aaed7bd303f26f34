"""Running the checks and reporting them."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rankwise.connector import Machine
from rankwise.errors import ConfigurationError, suggest
from rankwise.lightning.conformance import without_notices
from rankwise.rank_zero import current_rank
from rankwise.strategies import Strategy
from rankwise.testing import fabric_checks, kind_checks, plain_checks, trainer_checks
from rankwise.testing.kinds import KINDS
from rankwise.testing.subject import Subject

_VARIATIONS: dict[str, dict[str, Any]] = {
    "same weights": {},
    "accumulation": {"accumulate": 2},
    "clipping by norm": {"clip_norm": 0.3},
    "clipping by value": {"clip_value": 0.02},
    "unused parameters": {"unused": True},
}
_MAY_BE_REFUSED = ("unused parameters",)
_CHECKS: dict[tuple[str, str], Callable[[Subject], float]] = {
    ("collectives", "plain"): plain_checks.collectives,
    ("collectives", "fabric"): fabric_checks.collectives,
}
for _loop, _checks in (("plain", plain_checks), ("trainer", trainer_checks), ("fabric", fabric_checks)):
    _CHECKS |= {(name, _loop): partial(_checks.training, **changes) for name, changes in _VARIATIONS.items()}
    _CHECKS |= {("checkpoint round trip", _loop): _checks.checkpoint, ("re-running", _loop): _checks.rerun}


@dataclass(frozen=True)
class Result:
    """The outcome of one check in one kind of loop."""

    check: str
    loop: str
    """ "plain", "trainer" or "fabric"."""
    status: str
    """ "passed", "failed", "refused" (a ``ConfigurationError`` where a strategy may decline) or "warned"."""
    detail: str


@dataclass(frozen=True)
class Report:
    """What ``check_strategy`` found. Printing it gives the table."""

    title: str
    results: tuple[Result, ...]
    kinds: tuple[Result, ...] = ()
    """The kinds of real models, each of which a strategy may refuse."""

    @property
    def failures(self) -> tuple[Result, ...]:
        return tuple(result for result in self.results + self.kinds if result.status == "failed")

    def __str__(self) -> str:
        rows = [
            f"  {result.check:<22} {result.loop:<8} {result.status:<8} {result.detail.strip().splitlines()[-1][:100]}"
            for result in self.results + self.kinds
        ]
        return "\n".join([self.title, *rows])


class ConformanceError(AssertionError):
    """A strategy failed some checks. ``report`` has them all."""

    def __init__(self, report: Report) -> None:
        details = "\n\n".join(f"{each.check} ({each.loop}): {each.detail}" for each in report.failures)
        count = len(report.results + report.kinds)
        super().__init__(f"{report.title} failed {len(report.failures)} of {count} checks.\n\n{details}")
        self.report = report


def check_strategy(
    strategy: str | Strategy,
    *,
    devices: int | str | Sequence[int] = 2,
    tolerance: float = 1e-5,
    only: Collection[str] | None = None,
    directory: str | os.PathLike[str] | None = None,
    **flags: Any,
) -> Report:
    """Train a small model under ``strategy``, in real processes, and compare each outcome with one plain process.

    Prints a table, and raises ``ConformanceError`` if any check failed. Ranks are spawned, so a script must call this
    under ``if __name__ == "__main__":``. Under torchrun or srun, call it on every rank.

    Args:
        strategy: A registered name or an instance.
        devices: As for ``rankwise.connect``.
        tolerance: The largest absolute difference that passes. The default suits float32.
        only: Names of checks or of loops to keep: "plain", "trainer" and, only if named, "fabric". "kinds" names
            every kind of model.
        directory: Where checkpoints go. Several nodes need one that they share.
        **flags: Further arguments of ``rankwise.connect``.
    """
    selected, kinds = _selected(only)
    subject = Subject(strategy, {"devices": devices, **flags}, Path())
    with without_notices(), warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        subject = _without_rerunning_the_script(subject)
        plan = subject.connect().plan
        if kinds is None:  # one rank has little to get wrong, and a compiling device would build a program for each
            is_worth_it = plan.world_size > 1 and subject.connect().device.type != "xla"
            kinds = [name for name, kind in KINDS.items() if kind.by_default and is_worth_it]
        with _shared_folder(subject, directory) as folder:
            # These checks measure how far the ranks are from one process, which says more than that they differ.
            check_off = {} if "check_replicas" in subject.connect().given_options else {"check_replicas": False}
            unchecked = replace(subject, folder=folder, flags=check_off | subject.flags)
            results = tuple(_result(*key, partial(_CHECKS[key], unchecked), tolerance) for key in selected)
        verdicts = kind_checks.verdicts(subject, kinds, tolerance)
    title = f"{plan.strategy} on {plan.world_size} x {plan.accelerator}, {plan.precision}, {plan.launcher} launcher"
    report = Report(title, results, tuple(Result(name, "plain", *verdict) for name, verdict in verdicts.items()))
    if current_rank() == 0:
        print(report, flush=True)
    if report.failures:
        raise ConformanceError(report)
    return report


def _selected(only: Collection[str] | None) -> tuple[list[tuple[str, str]], list[str] | None]:
    """The checks, and the kinds of models: None for the usual ones."""
    wanted = {only} if isinstance(only, str) else set(only or ())
    names, loops = ({key[column] for key in _CHECKS} for column in (0, 1))
    names |= {"kinds", *KINDS}
    for unknown in wanted - names - loops:
        raise ConfigurationError(f"only={only!r} names no check or loop {unknown!r}. {suggest(unknown, names | loops)}")
    names, loops = wanted & names, wanted & loops or loops - {"fabric"}
    selected = [(name, loop) for name, loop in _CHECKS if (name in names or not names) and loop in loops]
    kinds = [name for name in KINDS if names & {name, "kinds"} and "plain" in loops]
    if not (selected or kinds):
        raise ConfigurationError(f"only={only!r} leaves nothing to check. Drop the loop's name from it.")
    return selected, kinds if names or "plain" not in loops else None


def _without_rerunning_the_script(subject: Subject) -> Subject:
    """The subprocess launcher would run the caller, often pytest, once more for each rank."""
    if "launcher" in subject.flags:
        return subject
    launcher = "fork" if Machine.detect().interactive else "spawn"
    candidate = replace(subject, flags=subject.flags | {"launcher": launcher})
    try:
        candidate.connect()
    except ConfigurationError:  # the strategy has a launcher of its own, or the real cause shows again without ours
        return subject
    return candidate


@contextmanager
def _shared_folder(subject: Subject, directory: str | os.PathLike[str] | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="rankwise-check-", dir=directory) as own:
        strategy = subject.connect()
        if strategy.world_size == 1 or not strategy.make_launcher().caller_is_rank:
            yield Path(own)
            return
        yield Path(strategy.launch(Strategy.broadcast, own))
        subject.connect().launch(Strategy.barrier)  # rank zero removes the folder


def _result(check: str, loop: str, run: Callable[[], float], tolerance: float) -> Result:
    try:
        found = run()
    except Exception as error:
        refused = check in _MAY_BE_REFUSED and isinstance(error, ConfigurationError)
        return Result(check, loop, "refused" if refused else "failed", f"{type(error).__name__}: {error}")
    return Result(check, loop, "passed" if found <= tolerance else "failed", f"largest difference {found:.1e}")
