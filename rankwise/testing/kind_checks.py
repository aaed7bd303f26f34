"""Running the kinds of models. One passes with one process's result, or if the strategy says that it cannot give it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from rankwise.errors import ConfigurationError
from rankwise.strategies import Strategy
from rankwise.testing.kind_problem import Loop, OneProcess
from rankwise.testing.kinds import KINDS
from rankwise.testing.problem import Recipe, difference
from rankwise.testing.subject import Subject

Verdict = tuple[str, str]
"""A status, and its detail."""
_WORST_FIRST = ("failed", "refused", "passed")


def verdicts(subject: Subject, names: Sequence[str], tolerance: float) -> dict[str, Verdict]:
    """They share a launch. If something other than a refusal ends that, each gets its own, to show which it was."""
    shared = [name for name in names if KINDS[name].shares_launch]
    found: dict[str, Verdict] = {}
    for group in (shared, *([name] for name in names)):
        if missing := [name for name in group if name not in found]:
            try:
                found |= subject.connect().launch(_try_all, missing, subject.recipe(), tolerance)
            except Exception as error:
                if len(missing) == 1:
                    found[missing[0]] = _verdict_on(error)
    return {name: found[name] for name in names}


def _try_all(strategy: Strategy, names: list[str], recipe: Recipe, tolerance: float) -> dict[str, Verdict]:
    return {name: _try(strategy, name, recipe, tolerance) for name in names}


def _try(strategy: Strategy, name: str, recipe: Recipe, tolerance: float) -> Verdict:
    kind, step_rows = KINDS[name], recipe.batch_size * recipe.replicas
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        try:
            found = kind.run(Loop(strategy, recipe.batch_size, step_rows))
        except ConfigurationError as error:
            if not kind.shares_launch:
                raise
            strategy.detach(failed=True)
            verdict = _verdict_on(error)
        else:
            strategy.detach()
            gap = difference(found, kind.run(Loop(OneProcess(), step_rows, step_rows)))
            verdict = "passed" if gap <= tolerance else "failed", f"largest difference {gap:.1e}"
    excuses = [str(each.message) for each in heard if kind.warning and kind.warning in str(each.message)]
    ranks = strategy.gather_objects((verdict, excuses))
    worst = min((verdict for verdict, _ in ranks), key=lambda verdict: _WORST_FIRST.index(verdict[0]))
    return ("warned", ranks[0][1][0]) if worst[0] == "failed" and ranks[0][1] else worst


def _verdict_on(error: Exception) -> Verdict:
    return "refused" if isinstance(error, ConfigurationError) else "failed", f"{type(error).__name__}: {error}"
