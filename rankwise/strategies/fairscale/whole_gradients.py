"""``parameter.grad`` as one process has it, although reduction leaves each gradient with its owner alone."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from rankwise.collectives import Collective
from rankwise.diagnostics.activity import operation

_stored: Any = Tensor.grad
# These drop, move or describe whatever is there. The compiler's also run on one rank alone, when its shapes change.
_CONTENT_WITH_A_PART = {
    ("torch.optim.optimizer", "zero_grad"),
    ("torch.nn.modules.module", "zero_grad"),
    ("torch.nn.modules.module", "_apply"),
    ("torch._dynamo.variables.builder", "safe_has_grad"),
    ("torch._subclasses.meta_utils", "safe_grad"),
}


def stored_gradient(parameter: Tensor) -> Tensor | None:
    """What this rank holds. Never communicates."""
    gradient: Tensor | None = _stored.__get__(parameter)
    return gradient


class WholeGradients:
    """The first read of any reduced gradient copies them all from their owners.

    Changes need no way back: every rank makes them, so the owner does too. A loop that reads none pays for no copy.
    """

    def __init__(self, owners: Mapping[Tensor, int], collective: Collective) -> None:
        self._owners, self._collective = owners, collective
        self._offered: set[Tensor] = set()
        self._unread: dict[Tensor, type] = {}
        """With their own classes, which are swapped for ones that notice the read."""
        self._spent: set[Tensor] = set()
        self._watching_classes: dict[type, type] = {}

    def offer(self, parameters: Iterable[Tensor], *, spent: bool = False) -> None:
        """The owners of these hold their reduced gradients. ``spent`` if a step has used them."""
        for parameter in parameters:
            (self._spent.add if spent else self._spent.discard)(parameter)
            if parameter in self._owners and parameter not in self._offered:
                self._offered.add(parameter)
                self._unread[parameter] = kind = type(parameter)
                parameter.__class__ = self._watching_classes.get(kind) or self._make_watching_class(kind)

    def withdraw(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Leave the gradients of these, or of all, with their owners alone. Never communicates."""
        for parameter in list(self._offered) if parameters is None else self._offered.intersection(parameters):
            self._offered.remove(parameter)
            if parameter in self._unread:
                parameter.__class__ = self._unread.pop(parameter)
            if self._owners[parameter] != self._collective.rank:
                parameter.grad = None

    def withdraw_spent(self) -> None:
        spent, self._spent = self._spent, set()
        self.withdraw(spent)

    def _make_watching_class(self, kind: type) -> type:
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def read(parameter: Tensor) -> Tensor | None:
            if parameter not in self._unread:  # a deep copy has taken the class along
                parameter.__class__ = kind
            elif _reader(sys._getframe(1)) not in _CONTENT_WITH_A_PART:
                self._gather()
            return stored_gradient(parameter)

        members = {"grad": property(read, _stored.__set__, _stored.__delete__), "__slots__": ()}
        self._watching_classes[kind] = watching = type(kind.__name__, (kind,), members)
        return watching

    def _gather(self) -> None:
        """Collective. All at once, so that ranks may read different gradients, in any order."""
        unread, self._unread = self._unread, {}
        for parameter, kind in unread.items():
            parameter.__class__ = kind
        owners = {parameter: owner for parameter, owner in self._owners.items() if parameter in unread}
        collective = self._collective
        with operation("reading gradients", sealed=True):
            here = [owner == collective.rank and parameter.grad is not None for parameter, owner in owners.items()]
            present = torch.tensor(here, dtype=torch.int32, device="cpu")
            collective.reduce_(present, "max")
            for (parameter, owner), is_present in zip(owners.items(), present.tolist(), strict=True):
                if owner != collective.rank:
                    parameter.grad = torch.empty_like(parameter) if is_present else None
                elif parameter.grad is not None:  # out of its bucket, so that it lasts as the copies do
                    parameter.grad = parameter.grad.clone()
                if parameter.grad is not None:
                    collective.broadcast_(parameter.grad.detach(), owner)


def _reader(frame: FrameType) -> tuple[str, str]:
    while frame.f_back is not None and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
        frame = frame.f_back  # the wrapper of torch.compiler.disable
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name
