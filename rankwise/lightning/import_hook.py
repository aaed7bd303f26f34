"""Acting on a module once somebody else has imported it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


@contextmanager
def when_imported(name: str, action: Action) -> Iterator[None]:
    """Call ``action(module)`` now if the module is loaded, or else when it gets imported inside the block."""
    finder = _Finder(name, action)
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(finder)


class _Finder(MetaPathFinder):
    def __init__(self, name: str, action: Action) -> None:
        self._name = name
        self._action = action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                spec.loader = _Loader(spec, self._action)
                return spec
        return None


class _Loader(Loader):
    def __init__(self, spec: ModuleSpec, action: Action) -> None:
        self._spec = spec
        self._real: Any = spec.loader
        self._action = action

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._real  # tracebacks and inspect ask it for the source
        self._real.exec_module(module)
        self._action(module)
