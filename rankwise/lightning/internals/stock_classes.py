"""Recognising the classes of Lightning and of Ray, and making our objects pass ``isinstance`` for them."""

from functools import cache
from typing import Any, Literal, SupportsIndex

from rankwise.lightning.internals.namespace import Namespace

RAYS_CLASSES = "ray.train.lightning"


class CountsAsStock:
    """For a class that depends on the plan, which a virtual subclass could not follow."""

    def _stock_class(self) -> type:
        raise NotImplementedError

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._stock_class()

    def __reduce__(self) -> tuple[object, ...]:
        return object.__new__, (type(self),), vars(self)


def derived(*bases: type, name: str | None = None) -> Any:
    """A class of these bases, whose instances pickle. Which Lightning the last comes from is known only at run time."""
    return _derived(name or bases[0].__name__, bases)


@cache
def _derived(name: str, bases: tuple[type, ...]) -> type:
    def reduce(instance: object, protocol: SupportsIndex) -> tuple[object, ...]:
        return _blank, (name, bases), vars(instance)

    members = {} if "__reduce_ex__" in vars(bases[0]) else {"__reduce_ex__": reduce}
    return type(name, bases, {"__module__": bases[0].__module__, **members})


def _blank(name: str, bases: tuple[type, ...]) -> object:
    return object.__new__(_derived(name, bases))


def stock_launcher(namespace: Namespace, kind: Literal["any", "script", "spawning"]) -> Any:
    if kind == "any":
        return namespace.module("strategies.launchers.launcher")._Launcher
    if kind == "spawning":
        return namespace.module("strategies.launchers")._MultiProcessingLauncher
    return namespace.module("strategies.launchers")._SubprocessScriptLauncher


def ray_class_of(given: object) -> str | None:
    """The name of the object's class, if that is exactly one of Ray's. A subclass has behaviour of its own."""
    return type(given).__name__ if type(given).__module__.startswith(f"{RAYS_CLASSES}.") else None
