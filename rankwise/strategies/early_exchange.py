"""One flag that all ranks need before backward. It rides on the step's control exchange, which is held early for it."""

from torch import Tensor

from rankwise.collectives import Collective, SerialCollective
from rankwise.collectives.control import Control, Flag
from rankwise.diagnostics.activity import operation

_RAISED = Flag.END_OF_DATA  # any flag that lasts for one exchange will do: this one pairs up with no other


class EarlyExchange:
    def __init__(self) -> None:
        self._held = Flag.NONE

    def any_rank(self, control: Control, raised: bool) -> bool:
        """Collective. Requests to stop that it brings are held back, or a loop might stop in the middle of a step."""
        agreed, world = control.agreed, control.collective
        control.agreed, control.collective = agreed | self._held, _PartOfBackward(world)
        try:
            return _RAISED in control.exchange(_RAISED if raised else Flag.NONE)
        finally:
            self._held, control.agreed, control.collective = control.agreed, agreed, world

    def end_step(self, control: Control) -> None:
        control.agreed |= self._held
        self._held = Flag.NONE


class _PartOfBackward(SerialCollective):
    """Reports name the innermost operation, and "reduce" would send users looking for a call of their own."""

    def __init__(self, world: Collective) -> None:
        super().__init__(world.device)
        self.rank, self.size, self._world = world.rank, world.size, world

    def reduce_(self, tensor: Tensor, op: str = "mean") -> None:
        with operation("gradient reduction"):
            self._world._reduce(tensor, op, checked=False)
