"""Changes to Lightning's objects that can be taken back."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

from rankwise.lightning.internals.wrapped import WRAPPED

_BY_NAME = {path.rpartition(".")[2]: methods for path, methods in WRAPPED.items()}
State = dict[str, object]


class Patches(ExitStack):
    """Sets attributes on instances, until exit. Copies and pickles of those instances are made without them."""

    def __init__(self) -> None:
        super().__init__()
        self._hidden: list[tuple[int, str]] = []
        self._outermost: dict[tuple[int, str], int] = {}

    def set(self, target: object, name: str, value: object) -> None:
        if callable(value):
            self._check(target, name, value)
        if not isinstance(target, ModuleType):
            self._hide_from_copies(target, name)
        self._set(target, name, value)

    def _hide_from_copies(self, target: object, name: str) -> None:
        """Whatever holds the Trainer takes it along, into a loader's spawned worker for one."""
        before = {name: vars(target)[name]} if name in vars(target) else {}
        if (id(target), name) not in self._hidden:  # the first change of a name knows what was there before
            self._hidden.append((id(target), name))
            self.edit_copies(target, lambda state: _without(name, state) | before)

    def edit_copies(self, target: object, edit: Callable[[State], State]) -> None:
        """Pass the attributes of each copy or pickle of ``target`` through ``edit``."""
        getstate = getattr(target, "__getstate__", partial(vars, target))

        def edited() -> object:
            state = getstate()
            return edit(_without("__getstate__", state)) if isinstance(state, dict) else state

        self._set(target, "__getstate__", edited)  # pickle and copy look it up on the instance

    def _set(self, target: object, name: str, value: object) -> None:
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


def _without(name: str, state: State) -> State:
    return {key: item for key, item in state.items() if key != name}


def _kinds(target: object) -> tuple[type | ModuleType, ...]:
    return (target,) if isinstance(target, ModuleType) else type(target).__mro__
