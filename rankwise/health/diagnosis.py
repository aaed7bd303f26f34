"""From all ranks' heartbeats to a report or a verdict. Pure, and linear in the number of ranks."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from rankwise.collectives.rendezvous import AFTER_THE_WATCHDOG
from rankwise.diagnostics.causes import Cause
from rankwise.diagnostics.wording import different_collectives, grouped, name_ranks
from rankwise.health.probe import GROUP_PREFIX, PREPARATION, Status

_SETTLE_SECONDS = 5.0
_POINT_TO_POINT = ("send", "recv")


@dataclass(frozen=True, kw_only=True)
class Limits:
    timeout: float
    report_after: float
    world_size: int

    @cached_property
    def interval(self) -> float:
        """Seconds between heartbeats. Rank zero hears at most some hundreds a second, however large the job."""
        return max(0.02, min(1.0, self.timeout / 10, self.report_after / 5)) * max(1, self.world_size / 512)

    @property
    def silence(self) -> float:
        """Seconds after which a rank counts as not answering."""
        return 4 * self.interval

    @property
    def settle(self) -> float:
        return min(_SETTLE_SECONDS, self.report_after)


@dataclass(frozen=True, kw_only=True)
class JobState:
    """The job as one process sees it."""

    statuses: Mapping[int, Status]
    silent: Mapping[int, float] = field(default_factory=dict)
    """The ranks that have stopped answering, and for how many seconds."""
    absent: Iterable[int] = ()
    """The ranks that have never joined."""
    address: str = ""

    def waits(self) -> dict[int, float]:
        """The ranks that wait for others, and for how long."""
        awaits_only_silent = all(status.finished or rank in self.silent for rank, status in self.statuses.items())
        waits = {}
        for rank, status in self.statuses.items():
            if status.finished:  # a rank that works on alone may take as long as it likes
                waits[rank] = min(self.silent.values(), default=0) if awaits_only_silent else 0
            elif rank not in self.silent:
                # After an asynchronous collective, a rank may stand still on any line that needs its result.
                is_held = status.still != status.blocked and _is_ahead(status, self._lowest, groups_only=True)
                waits[rank] = status.still if is_held else status.blocked
        return {rank: seconds for rank, seconds in waits.items() if seconds > 0}

    @cached_property
    def _lowest(self) -> dict[str, int]:
        """Made on demand, because a pass over all counts of a thousand ranks is most of a review's work."""
        return _lowest_counts(self.statuses.values())

    def timed_waits(self, waits: Mapping[int, float]) -> list[float]:
        """The seconds that count against the timeout. Some waits are only reported, as long as every rank answers."""
        is_alone = len(self.statuses) > 1 and sum(not each.finished for each in self.statuses.values()) == 1
        silence = max(self.silent.values(), default=0)
        timed = []
        for rank, seconds in waits.items():
            status = self.statuses[rank]
            # gloo counts sends too, so a rank that works on alone may only seem to be ahead of the others.
            is_open_ended = status.operation == PREPARATION or (is_alone and not (status.blocked or status.finished))
            timed.append(min(seconds, silence) if is_open_ended else seconds)
        return [seconds for seconds in timed if seconds > 0]

    def missing(self, waits: Mapping[int, float]) -> list[int]:
        present = (rank for rank, status in self.statuses.items() if rank not in waits and not status.finished)
        return sorted({*present, *self.silent, *self.absent})


def report(job: JobState) -> str:
    """Who waits, who is missing, and where each of them is."""
    waits = job.waits()
    places = {rank: _state_of(job, rank, waits) for rank in {*job.statuses, *job.missing(waits)}}
    stacks = {
        rank: status.stack
        for rank, status in job.statuses.items()
        if status.stack and not status.finished and rank not in job.silent
    }
    lines = [f"{_headline(job, waits)}:", *(f"  {ranks}: {place}" for ranks, place in grouped(places))]
    for ranks, stack in grouped(stacks):
        lines += [f"  Stack of {ranks} (most recent call last):", textwrap.indent(stack, "  ")]
    return "\n".join(lines)


def timed_out(job: JobState, limits: Limits) -> Cause:
    waits = job.waits()
    missing = job.missing(waits)
    return Cause(
        kind="stuck",
        rank=min(missing, default=None),
        summary=f"it timed out: {_headline(job, waits, limits.timeout)}. "
        "If that long a wait is intended, raise timeout= or RANKWISE_TIMEOUT.",
        details=report(job),
        silent=tuple(job.silent),
    )


def left_early(job: JobState, waiting: Iterable[int]) -> Cause:
    finished = [rank for rank, status in job.statuses.items() if status.finished]
    places = {rank: _call_of(job.statuses[rank]) for rank in waiting if rank in job.statuses}
    where = "; ".join(f"{ranks} waited in {place}" for ranks, place in grouped(places))
    return Cause(
        kind="stuck",
        rank=min(finished),
        summary=f"{name_ranks(finished)} had finished while {where or 'others still needed it'}\n"
        "Every rank must make the same collective calls: look for an early return, or for loops of unequal length.",
    )


def verdict(job: JobState, limits: Limits) -> Cause | None:
    """The reason to end the job now, if there is one."""
    statuses, waits = job.statuses, job.waits()
    if places := _mismatched_calls(statuses, limits):
        held = {rank: replace(statuses[rank], blocked=statuses[rank].still) for rank in places}
        details = report(replace(job, statuses={**statuses, **held}))
        return Cause(kind="stuck", rank=None, summary=different_collectives(places), details=details)
    # gloo is given no limit of its own, so a call that all have queued, and that never finishes, is ended here.
    if overdue := {rank: each for rank, each in statuses.items() if _is_overdue(each, limits)}:
        held = {rank: replace(status, blocked=status.still) for rank, status in overdue.items()}
        return timed_out(replace(job, statuses={**statuses, **held}), limits)
    if not waits:
        return None
    finished = [status for status in statuses.values() if status.finished]
    if finished:
        final = _lowest_counts(finished)
        stranded = [rank for rank in waits if _held(statuses[rank], limits) and _is_ahead(statuses[rank], final)]
        if stranded and all(status.finished or _held(status, limits) >= limits.settle for status in statuses.values()):
            return left_early(job, stranded)
    elif not job.missing(waits) and _is_deadlock(list(statuses.values()), limits):
        summary = different_collectives({rank: _call_of(status) for rank, status in statuses.items()})
        return Cause(kind="stuck", rank=None, summary=summary, details=report(job))
    return timed_out(job, limits) if max(job.timed_waits(waits), default=0) >= limits.timeout else None


def _is_overdue(status: Status, limits: Limits) -> bool:
    in_gloo = any(call.startswith("gloo") for call in status.pending.values())
    return in_gloo and status.operation != PREPARATION and status.still >= limits.timeout + AFTER_THE_WATCHDOG


def _held(status: Status, limits: Limits) -> float:
    """Seconds in a collective, or behind a queued one. The latter may be overlapped work, so it must last longer."""
    return status.still if status.pending and status.still >= limits.report_after else status.blocked


def _call_of(status: Status, key: str | None = None) -> str:
    if not status.pending or (status.blocked and key is None):
        return status.place
    call = status.pending[key or next(iter(status.pending))]
    return f"{status.place} ({call})" if status.blocked else f"{call}, queued before {status.line}"


def _mismatched_calls(statuses: Mapping[int, Status], limits: Limits) -> dict[int, str]:
    """Where ranks have queued different calls at the same place in one group's order. No slow GPU looks like that."""
    calls: dict[str, dict[int, str]] = {}
    for rank, status in statuses.items():
        for key, call in status.pending.items() if status.still >= limits.settle else ():
            calls.setdefault(key, {})[rank] = call
    for key, by_rank in calls.items():
        if len(set(by_rank.values())) > 1:
            return {rank: _call_of(statuses[rank], key) for rank in by_rank}
    return {}


def _is_deadlock(statuses: list[Status], limits: Limits) -> bool:
    """All ranks wait. A slow transfer looks like that too, but there one rank is merely further on than another."""
    if min(_held(status, limits) for status in statuses) < limits.settle:
        return False
    stuck = statuses
    while stuck:  # drop those who await no one in the set: what remains await each other
        lowest = _lowest_counts(stuck)
        ahead = [status for status in stuck if _is_ahead(status, lowest)]
        if len(ahead) == len(stuck):
            return True
        stuck = ahead
    if any(not each.blocked or any(call.startswith("nccl") for call in each.pending.values()) for each in statuses):
        return False  # the calls in the queue match, so a GPU runs behind
    # Two different calls on one process group get the same number. All that shows is that nothing moves.
    operations = {status.operation for status in statuses}
    if len(operations) == 1 or any(word in name for name in operations for word in _POINT_TO_POINT):
        return False
    lowest = _lowest_counts(statuses)
    if any(_is_ahead(status, lowest, groups_only=True) and not status.is_unsure for status in statuses):
        return False  # it has finished the call that the others are in, and their network is slow
    behind = [status for status in statuses if not _is_ahead(status, lowest)]
    if len(behind) < len(statuses) and any(status.is_unsure for status in behind):
        return False  # a backward pass that waits for a compiler or a disk
    patience = limits.settle if "torch.distributed.barrier" in operations else limits.report_after
    return min(status.idle for status in statuses) >= patience


def _lowest_counts(statuses: Iterable[Status]) -> dict[str, int]:
    """Only its members count a process group, but every rank counts for an operation."""
    everyone = list(statuses)
    counts = defaultdict(list)
    for status in everyone:
        for name, count in status.counts.items():
            counts[name].append(count)
    return {
        name: min(found) if name.startswith(GROUP_PREFIX) or len(found) == len(everyone) else 0
        for name, found in counts.items()
    }


def _is_ahead(status: Status, lowest: Mapping[str, int], *, groups_only: bool = False) -> bool:
    if any(count > lowest.get(name, count) for name, count in status.counts.items() if name.startswith(GROUP_PREFIX)):
        return True
    name = status.awaited
    return not groups_only and name is not None and status.counts.get(name, 0) > lowest.get(name, 0)


def _headline(job: JobState, waits: Mapping[int, float], seconds: float | None = None) -> str:
    seconds = max(waits.values(), default=0) if seconds is None else seconds
    waited = f"{name_ranks(waits) or 'a rank'} waited {seconds:.0f} s"
    if not (missing := job.missing(waits)):
        return f"{waited}, though no rank is missing"
    return f"{waited} for {name_ranks(missing)}" + (f" to join at {job.address}" if job.absent else "")


def _state_of(job: JobState, rank: int, waits: Mapping[int, float]) -> str:
    status = job.statuses.get(rank)
    if rank in job.silent:
        last_seen = f"; last seen at {status.line}" if status else ""
        return f"missing, and does not answer (stopped, unreachable, or in a call that holds the GIL){last_seen}"
    if status is None:
        return f"missing, and has not joined; awaited at {job.address}"
    if status.finished:
        return "finished"
    if rank in waits:
        return f"waits in {status.place}" if status.operation else f"waits at {status.line}"
    return f"missing, busy at {status.line}"
