"""The one small exchange a step, through which ranks agree to stop."""

from __future__ import annotations

import enum
from collections.abc import Callable

import torch

from rankwise.collectives.base import Collective
from rankwise.diagnostics.activity import operation
from rankwise.rank_zero import log


class Flag(enum.IntFlag):
    NONE = 0
    UNUSUAL_LOSS = enum.auto()
    STOP = enum.auto()
    TERMINATE = enum.auto()
    REQUEUE = enum.auto()
    FINISH = enum.auto()
    """A Trainer's ``should_stop``, which unlike STOP can be taken back."""
    VALIDATE = enum.auto()
    MEET = enum.auto()
    VOTE = enum.auto()


PREEMPTED = Flag.TERMINATE | Flag.REQUEUE
_LASTING = int(PREEMPTED | Flag.STOP)
_BITS = range(Flag.VOTE.bit_length())
_MEET, _VOTE = int(Flag.MEET), int(Flag.VOTE)


class Control:
    """Flags that any rank may raise and that all ranks then see at the same step."""

    def __init__(self, collective: Collective) -> None:
        self.collective = collective
        self.agreed = Flag.NONE
        """STOP, TERMINATE and REQUEUE, from the exchange on that carried them. The same on every rank."""
        self.meeting: Callable[[], None] | None = None
        """A collective that all ranks run right after the next exchange, once any has set ``wants_meeting``."""
        self.wants_meeting = False
        self._requested: set[int] = set()  # adding is atomic, and a signal handler may interrupt any other update
        self._held = Flag.NONE
        self._exchanged = False
        self._vote: Vote | None = None

    @property
    def requested(self) -> Flag:
        """What this rank has raised, whether or not the others know yet."""
        return Flag(_union(self._requested))

    def request(self, flag: Flag) -> None:
        """Raise a flag on this rank. Safe inside a signal handler."""
        self._requested.add(int(flag))

    def exchange(self, once: Flag = Flag.NONE) -> Flag:
        """Collective: every flag raised on any rank. ``once`` is sent with this exchange and not remembered."""
        with operation("end of step"):
            seen = self._combine(once)
        self._agree(seen)
        return seen

    def before_backward(self, is_unusual: bool) -> bool:
        """Collective: the step's exchange, held early to ask whether any rank's loss is unusual."""
        seen = self._combine(Flag.UNUSUAL_LOSS if is_unusual else Flag.NONE, "gradient reduction")
        self._held |= seen  # until end_step, or a loop might stop in the middle of a step
        return Flag.UNUSUAL_LOSS in seen

    def end_step(self) -> None:
        held, self._held = self._held, Flag.NONE
        self._agree(held)

    def _combine(self, once: Flag, name: str | None = None) -> Flag:
        vote, self._vote = self._vote, None
        bits = int(once) | _union(self._requested) | (_VOTE if vote is not None and vote.mine else 0)
        bits |= _MEET * self.wants_meeting
        if self.collective.size > 1:
            # A maximum for each bit, because not every transport has a bitwise or.
            own = [bits >> bit & 1 for bit in _BITS]
            raised = self.collective.reduce_numbers(own, "max", torch.int32, reported_as=name)
            bits = sum(on << bit for bit, on in enumerate(raised))
        if vote is not None:
            vote.outcome = bool(bits & _VOTE)
        self._exchanged = True
        if bits & _MEET and self.meeting is not None:
            self.wants_meeting = False
            self.meeting()
        return Flag(bits & ~(_MEET | _VOTE))

    def poll(self) -> Flag:
        """The agreed flags at a step boundary. Communicates only if nothing has since the last boundary."""
        if not self._exchanged or self._vote is not None:
            self.exchange()
        self._exchanged = False
        return self.agreed

    def vote(self, yes: bool) -> Vote:
        """Ask whether any rank says yes, at no cost if the answer can wait for the next exchange. Collective."""
        if self._vote is not None:
            self.exchange()
        self._vote = Vote(self, yes)
        return self._vote

    def _agree(self, seen: Flag) -> None:
        if not int(seen) & _LASTING:
            return
        flags = seen & _LASTING
        if flags & PREEMPTED and not self.agreed & PREEMPTED and self.collective.rank == 0:
            # Said at once, because a plain loop that never reads should_stop would seem to ignore the signal.
            log.info(
                "%s was received. All ranks stop at the next step, or in a plain loop when it reads should_stop.",
                "The requeue signal" if flags & Flag.REQUEUE else "SIGTERM",
            )
        self.agreed |= flags


class Vote:
    def __init__(self, control: Control, mine: bool) -> None:
        self._control = control
        self.mine = mine
        self.outcome: bool | None = None

    def result(self) -> bool:
        """Whether any rank said yes. Every rank must ask at the same point."""
        if self.outcome is None:
            self._control.exchange()
        return bool(self.outcome)


def _union(flags: set[int]) -> int:
    bits = 0
    for flag in tuple(flags):
        bits |= flag
    return bits
