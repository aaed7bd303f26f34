"""``parameter.grad`` as one process has it, although reduction leaves each gradient with its owner alone."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType

import torch
from torch import Tensor

from rankwise.collectives import Collective
from rankwise.diagnostics.activity import operation
from rankwise.strategies.gradients import Gradients, Pieces, used_on_any_rank
from rankwise.strategies.parameter_classes import gradient_property, restore_classes, stored_gradient

# These drop, move or describe whatever is there. The compiler's also run on one rank alone, when its shapes change.
_CONTENT_WITH_A_PART = {
    ("torch.optim.optimizer", "zero_grad"),
    ("torch.nn.modules.module", "zero_grad"),
    ("torch.nn.modules.module", "_apply"),
    ("torch._dynamo.variables.builder", "safe_has_grad"),
    ("torch._subclasses.meta_utils", "safe_grad"),
}


class OwnedGradients(Gradients):
    """The first read of any reduced gradient copies them all from their owners.

    Changes need no way back: every rank makes them, so the owner does too. A loop that reads none pays for no copy.
    """

    def __init__(self, owners: Mapping[Tensor, int], collective: Collective) -> None:
        super().__init__(collective)
        self._owners, self._collective = owners, collective
        self._offered: set[Tensor] = set()
        self._unread: set[Tensor] = set()
        self._spent: set[Tensor] = set()
        self._gather_on_read = gradient_property(torch.compiler.disable(self._read))

    def pieces(self, parameters: Sequence[Tensor]) -> list[Pieces]:
        own, copies = Pieces([]), Pieces([], share=0)  # a user's read makes copies of other ranks' gradients
        for parameter in parameters:
            if (gradient := stored_gradient(parameter)) is not None and gradient.numel():
                is_own = self._owners.get(parameter) in (None, self._collective.rank)
                (own if is_own else copies).tensors.append(gradient)
        return [own, copies]

    def offer(self, parameters: Iterable[Tensor], *, spent: bool = False) -> None:
        """The owners of these hold their reduced gradients. ``spent`` if a step has used them."""
        for parameter in parameters:
            (self._spent.add if spent else self._spent.discard)(parameter)
            if parameter in self._owners and parameter not in self._offered:
                self._offered.add(parameter)
                self._unread.add(parameter)
                self._gather_on_read.apply([parameter])

    def withdraw(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Leave the gradients of these, or of all, with their owners alone. Never communicates."""
        for parameter in list(self._offered) if parameters is None else self._offered.intersection(parameters):
            self._offered.remove(parameter)
            self._unread.discard(parameter)
            restore_classes([parameter])
            if self._owners[parameter] != self._collective.rank:
                parameter.grad = None

    def withdraw_spent(self) -> None:
        spent, self._spent = self._spent, set()
        self.withdraw(spent)

    def _read(self, parameter: Tensor) -> Tensor | None:
        if parameter not in self._unread:  # a deep copy has taken the class along
            restore_classes([parameter])
        elif _reader(sys._getframe(1)) not in _CONTENT_WITH_A_PART:
            self._gather()
        return stored_gradient(parameter)

    def _gather(self) -> None:
        """Collective. All at once, so that ranks may read different gradients, in any order."""
        unread = [parameter for parameter in self._owners if parameter in self._unread]
        self._unread.clear()
        restore_classes(unread)
        collective = self._collective
        with operation("reading gradients", sealed=True):
            for parameter in unread:
                if self._owners[parameter] != collective.rank:
                    parameter.grad = None
            for parameter in used_on_any_rank(collective, unread):
                # The owner's leaves its bucket, so that it lasts as the copies do.
                parameter.grad = torch.empty_like(parameter) if parameter.grad is None else parameter.grad.clone()
                collective.broadcast_(parameter.grad.detach(), self._owners[parameter])


def _reader(frame: FrameType) -> tuple[str, str]:
    while frame.f_back is not None and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
        frame = frame.f_back  # the wrapper of torch.compiler.disable
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name
