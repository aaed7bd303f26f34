"""Making our objects pass ``isinstance`` for the class that Lightning would have chosen."""

from typing import Any

from rankwise.lightning.internals.namespace import Namespace


class CountsAsStock:
    """For a class that depends on the plan, which a virtual subclass could not follow."""

    def _stock_class(self) -> type:
        raise NotImplementedError

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._stock_class()

    def __reduce__(self) -> tuple[object, ...]:
        return _blank, (type(self),), vars(self)


def _blank(kind: type[CountsAsStock]) -> CountsAsStock:
    return object.__new__(kind)


def any_launcher(namespace: Namespace) -> Any:
    return namespace.module("strategies.launchers.launcher")._Launcher


def script_launcher(namespace: Namespace) -> Any:
    return namespace.module("strategies.launchers")._SubprocessScriptLauncher


def spawning_launcher(namespace: Namespace) -> Any:
    return namespace.module("strategies.launchers")._MultiProcessingLauncher
