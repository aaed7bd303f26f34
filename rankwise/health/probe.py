"""Looking at a rank from another thread, at no cost to the rank itself."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

import torch.distributed as dist

from rankwise.diagnostics import activity, stacks
from rankwise.diagnostics.frames import of_thread
from rankwise.health.pending import PendingCollectives

GROUP_PREFIX = "group "
PREPARATION = "the barrier after prepare_data"
_IDLE_CPU_SHARE = 0.03


@dataclass(frozen=True, kw_only=True)
class Status:
    """One rank's heartbeat."""

    launch: int = 0
    working: bool = True
    """Inside a launch."""
    finished: bool = False
    """It will never communicate again."""
    still: float = 0
    """Seconds at the same place, with no operation entered."""
    idle: float = 0
    """Seconds of those without using the CPU."""
    blocked: float = 0
    """Seconds of those inside a communication call."""
    is_unsure: bool = False
    """In a call that may compute or communicate, so that ``blocked`` is a guess from its idleness."""
    operation: str = ""
    line: str = ""
    stack: str = ""
    counts: dict[str, int] = field(default_factory=dict)
    """The collectives issued in each torch process group, and how often each of our operations was entered."""
    awaited: str | None = None
    """The operation in ``counts`` that it cannot leave before the others have entered it."""
    pending: dict[str, str] = field(default_factory=dict)
    """While it stands still, the collectives that it has queued and that have not finished."""

    @property
    def place(self) -> str:
        return f"{self.operation} at {self.line}" if self.operation else self.line


class Probe:
    """Watches the thread that creates it."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._thread = threading.get_ident()
        self._activity = activity.current()
        self._progress: object = None
        self._position: object = None
        self._still = self._idle = 0.0
        self._clock, self._cpu = time.monotonic(), 0.0
        self._pending = PendingCollectives()
        self._final_counts: dict[str, int] | None = None

    def keep_counts(self) -> None:
        """Call before the groups are destroyed: how far this rank came shows whether others wait for it in vain."""
        self._final_counts = _collectives_issued()

    def look(self, *, longest_step: float, launch: int, working: bool, finished: bool) -> Status:
        """``longest_step`` keeps the time for which the whole job was suspended from counting as waiting."""
        frames = of_thread(self._thread)
        operations, entered = list(self._activity.open), self._activity.entered.copy()
        counts = _collectives_issued() if self._final_counts is None else dict(self._final_counts)
        for each, count in entered.items():
            if each.ranks in (None, self._world_size):
                counts[each.name] = counts.get(each.name, 0) + count

        progress, position = (counts, sum(entered.values())), stacks.position(frames)
        clock, cpu = time.monotonic(), time.process_time() - time.thread_time()
        step = min(clock - self._clock, longest_step)
        advanced = progress != self._progress
        moved = advanced or position != self._position
        self._still = 0 if moved else self._still + step
        self._idle = 0 if moved or cpu - self._cpu > _IDLE_CPU_SHARE * (clock - self._clock) else self._idle + step
        self._progress, self._position, self._clock, self._cpu = progress, position, clock, cpu

        preparing = stacks.awaits_preparation(frames)
        communicating, is_unsure = stacks.is_communicating(frames), stacks.may_be_communicating(frames)
        whole_job = bool(operations) and operations[-1].ranks in (None, self._world_size)
        return Status(
            still=self._still,
            idle=self._idle,
            blocked=self._still if communicating or preparing else self._idle if is_unsure else 0,
            is_unsure=is_unsure,
            operation=PREPARATION if preparing else stacks.torch_call(frames) or activity.name_of(operations),
            line=stacks.user_line(frames),
            stack="" if advanced else stacks.format_frames(frames),
            counts=counts,
            awaited=operations[-1].name if communicating and whole_job else None,
            pending=self._pending.read() if self._still else {},
            launch=launch,
            working=working,
            finished=finished,
        )


def _collectives_issued() -> dict[str, int]:
    """torch numbers each group's collectives, which shows those of users and engines that we do not mark."""
    counts = {}
    for group in list(dist.distributed_c10d._world.pg_map):
        with suppress(Exception):  # some back ends keep no count
            counts[GROUP_PREFIX + group.group_name] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts
