"""The one small exchange a step, through which ranks agree to stop."""

import enum

import torch

from rankwise.collectives.base import Collective


class Flag(enum.IntFlag):
    NONE = 0
    END_OF_DATA = enum.auto()
    STOP = enum.auto()
    TERMINATE = enum.auto()
    REQUEUE = enum.auto()


_FLAGS = (Flag.END_OF_DATA, Flag.STOP, Flag.TERMINATE, Flag.REQUEUE)


class Control:
    """Flags that any rank may raise and that all ranks then see at the same step."""

    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        self._requested = Flag.NONE
        self._exchanged = False
        self.agreed = Flag.NONE

    def request(self, flag: Flag) -> None:
        """Raise a flag on this rank. Safe inside a signal handler."""
        self._requested |= flag

    def exchange(self, once: Flag = Flag.NONE) -> Flag:
        """Collective: every flag raised on any rank. ``once`` is sent with this exchange and not remembered."""
        seen = self._requested | once
        if self._collective.size > 1:
            raised = torch.tensor([flag in seen for flag in _FLAGS], dtype=torch.int32, device="cpu")
            self._collective.reduce_(raised, "max")
            seen = Flag(sum(flag for flag, on in zip(_FLAGS, raised.tolist(), strict=True) if on))
        self.agreed |= seen & ~Flag.END_OF_DATA
        self._exchanged = True
        return seen

    def poll(self) -> Flag:
        """The agreed flags at a step boundary. Communicates only if nothing has since the last boundary."""
        if not self._exchanged:
            self.exchange()
        self._exchanged = False
        return self.agreed
