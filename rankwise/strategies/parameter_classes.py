"""Noticing what code does with a parameter. torch has no hook for that, so it gets a subclass for a while."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

_stored: Any = Tensor.grad


class ClassSwap:
    """Gives parameters a subclass of their class, with ``members`` added."""

    def __init__(self, **members: object) -> None:
        self._members = members | {"__slots__": ()}
        self._subclasses: dict[type, type] = {}

    def apply(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            kind = type(parameter)
            if kind not in self._subclasses:
                plain = getattr(kind, "plain_class", kind)
                subclass = type(kind.__name__, (kind,), self._members | {"plain_class": plain})
                self._subclasses |= {kind: subclass, subclass: subclass}
            parameter.__class__ = self._subclasses[kind]


def restore_classes(parameters: Iterable[Tensor]) -> None:
    """Undo every ``ClassSwap``."""
    for parameter in parameters:
        parameter.__class__ = getattr(type(parameter), "plain_class", type(parameter))


def gradient_property(read: Callable[[Tensor], Tensor | None], write: Callable[..., None] | None = None) -> ClassSwap:
    """Sends ``parameter.grad`` to an engine that has to gather it."""
    return ClassSwap(grad=property(read, write or _stored.__set__, _stored.__delete__))


def stored_gradient(parameter: Tensor) -> Tensor | None:
    """What this rank holds. Never communicates."""
    gradient: Tensor | None = _stored.__get__(parameter)
    return gradient
