"""How ranks start and end."""

from collections import defaultdict

from rankwise.collectives.rendezvous import Rendezvous
from rankwise.launchers.base import Launcher, launcher_named


class _Transitional(defaultdict):  # type: ignore[type-arg]
    def __missing__(self, name: str) -> object:
        return lambda: launcher_named(name)


LAUNCHERS = _Transitional()

__all__ = ["LAUNCHERS", "Launcher", "Rendezvous", "launcher_named"]
