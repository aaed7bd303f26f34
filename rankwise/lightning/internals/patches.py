"""Changes to Lightning's objects that can be taken back."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

from rankwise.lightning.internals.wrapped import WRAPPED

_BY_NAME = {path.rpartition(".")[2]: methods for path, methods in WRAPPED.items()}


class Patches(ExitStack):
    """Sets attributes on instances, and restores them on exit so that the instances pickle again."""

    def __init__(self) -> None:
        super().__init__()
        self._outermost: dict[tuple[int, str], int] = {}

    def set(self, target: object, name: str, value: object) -> None:
        if callable(value):
            self._check(target, name, value)
        attributes = vars(target)
        if name in attributes:
            self.callback(attributes.__setitem__, name, attributes[name])
        else:
            self.callback(attributes.pop, name, None)
        attributes[name] = value

    def around(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a method by ``wrapper``, which gets the present one as its first argument."""
        self.set(target, name, partial(wrapper, getattr(target, name)))

    def _check(self, target: object, name: str, function: object) -> None:
        file = getattr(function, "func", function).__module__.rpartition(".")[2]
        kinds = [kind.__name__.rpartition(".")[2] for kind in _kinds(target)]
        files = next((_BY_NAME[kind][name].split() for kind in kinds if name in _BY_NAME.get(kind, ())), [])
        if file not in files[self._outermost.get((id(target), name), 0) :]:
            raise RuntimeError(f"{file}.py wraps {kinds[0]}.{name}, but wrapped.py lists {files}, in that order.")
        self._outermost[id(target), name] = files.index(file)


def _kinds(target: object) -> tuple[type | ModuleType, ...]:
    return (target,) if isinstance(target, ModuleType) else type(target).__mro__
