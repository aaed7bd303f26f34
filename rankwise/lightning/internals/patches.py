"""Changes to objects that can be taken back."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any


class Patches(ExitStack):
    """Sets attributes on instances, and restores them on exit so that the instances pickle again."""

    def set(self, target: Any, name: str, value: Any) -> None:
        attributes = vars(target)
        if name in attributes:
            self.callback(attributes.__setitem__, name, attributes[name])
        else:
            self.callback(attributes.pop, name, None)
        attributes[name] = value

    def around(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a method by ``wrapper``, which gets the present one as its first argument."""
        self.set(target, name, partial(wrapper, getattr(target, name)))

    def undo(self) -> None:
        self.close()
