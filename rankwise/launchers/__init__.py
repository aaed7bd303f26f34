"""How ranks start and end."""

from collections import defaultdict
from collections.abc import Callable

from rankwise.collectives.rendezvous import Rendezvous
from rankwise.launchers.base import Launcher, launcher_named


class _Transitional(defaultdict[str, Callable[[], Launcher]]):
    def __missing__(self, name: str) -> Callable[[], Launcher]:
        return lambda: launcher_named(name)


LAUNCHERS = _Transitional()

__all__ = ["LAUNCHERS", "Launcher", "Rendezvous", "launcher_named"]
