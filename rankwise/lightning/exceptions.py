"""Our errors as Lightning's too, so that handlers written for either catch them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from rankwise.errors import ConfigurationError
from rankwise.health.preemption import Preempted
from rankwise.lightning.internals.namespace import Namespace


@contextmanager
def as_lightnings_too(namespace: Namespace) -> Iterator[None]:
    try:
        yield
    except (ConfigurationError, Preempted) as error:
        ours: type = type(error)
        both = _joint_class(namespace, ours)(*error.args)
        vars(both).update(vars(error))
        raise both.with_traceback(error.__traceback__) from error.__cause__


@cache
def _joint_class(namespace: Namespace, ours: type[BaseException]) -> type[BaseException]:
    stock = namespace.module("utilities.exceptions")
    theirs = [stock.SIGTERMException] if issubclass(ours, Preempted) else [stock.MisconfigurationException, ValueError]
    if issubclass(ours, theirs[0]):  # from a Trainer inside this one
        return ours
    members = {"__module__": ours.__module__, "__reduce__": lambda error: (ours, error.args, vars(error))}
    return type(ours.__name__, (ours, *theirs), members)
