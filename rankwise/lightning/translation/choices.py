"""Collecting choices that can be made in several places."""

from __future__ import annotations

from typing import Any

from rankwise.connector.flags import is_auto, parse_devices
from rankwise.errors import ConfigurationError
from rankwise.options import Options


class Choices:
    """Values by name, each with the words that chose it. Two places that disagree are an error."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.values = dict(given)
        self._sources: dict[str, str] = {}

    def get(self, name: str) -> Any:
        """The value, or None where it was left open."""
        value = self.values.get(name)
        return None if is_auto(value) else value

    def claim(self, name: str, value: object, source: str) -> None:
        present = self.get(name)
        turned_off = name == "requeue_signal" and name in self.values  # the one choice for which None is an answer
        if present is not None or turned_off:
            agreed = _agreement(name, present, value)
            if agreed is None and present is not value:
                raise self._conflict(name, f"{source} means {name}={shown(value)}")
            value = agreed
        self.values[name] = value
        self._sources.setdefault(name, source)

    def _conflict(self, name: str, other_side: str) -> ConfigurationError:
        present = f"{name}={shown(self.values[name])}"
        side = f"{self._sources[name]} means {present}" if name in self._sources else f"{present} was passed"
        return ConfigurationError(f"{other_side}, but {side}. Keep one of them.")


def shown(value: object) -> str:
    """A value as the user would recognise it: most of Lightning's objects have no useful ``repr``."""
    return f"{type(value).__name__}(...)" if repr(value) == object.__repr__(value) else repr(value)


def _agreement(name: str, first: object, second: object) -> Any:
    """The more specific of two values that mean the same, or None."""
    if name == "devices":
        one, other = parse_devices(first), parse_devices(second)
        if one.count != other.count or (one.indices and other.indices and one.indices != other.indices):
            return None
        return first if one.indices else second
    if name in ("timeout", "requeue_signal"):
        first, second = (getattr(Options.parse({name: value}, {}), name) for value in (first, second))
    if isinstance(first, str) and isinstance(second, str):
        first, second = first.strip().lower(), second.strip().lower()
        if name == "accelerator" and {first, second} in ({"gpu", "cuda"}, {"gpu", "mps"}, {"xla", "tpu"}):
            return second if first in ("gpu", "xla") else first
    return first if first == second else None
