"""Our errors as Lightning's too, so that handlers written for either catch them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pickle import PicklingError, UnpicklingError

from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from rankwise.checkpoints.failures import DamagedCheckpointError
from rankwise.errors import CheckpointError, ConfigurationError, RankFailedError, RankwiseError
from rankwise.health.preemption import Preempted
from rankwise.lightning.internals.namespace import Namespace

Kinds = tuple[type, ...]
_FROM_FILES = (UnpicklingError, EOFError, FileNotFoundError, IsADirectoryError, PermissionError, OSError)
_FROM_PICKLING = (PicklingError, TypeError)


@contextmanager
def as_lightnings_too(namespace: Namespace, *, spawning: bool = False) -> Iterator[None]:
    """``spawning`` says that the block starts ranks and is none itself."""
    try:
        yield
    except (RankwiseError, Preempted) as error:
        theirs = tuple(kind for kind in _kinds_for(error, namespace, spawning) if not isinstance(error, kind))
        if not theirs:
            raise
        ours: type = type(error)
        both = _joint_class(ours, theirs)(*error.args)
        vars(both).update(vars(error))
        if isinstance(error, RankFailedError):
            facts = {"msg": str(error), "error_index": error.rank}
            for name in ("msg", "error_index", "error_pid", "exit_code", "signal_name"):
                setattr(both, name, facts.get(name))
        raise both.with_traceback(error.__traceback__) from error.__cause__


def _kinds_for(error: BaseException, namespace: Namespace, spawning: bool) -> Kinds:
    """What Lightning raises in the same case."""
    stock = namespace.module("utilities.exceptions")
    if isinstance(error, Preempted):
        return (stock.SIGTERMException,) if hasattr(stock, "SIGTERMException") else ()  # Fabric has none
    if isinstance(error, ConfigurationError):
        return (stock.MisconfigurationException, ValueError, *[TypeError] * str(error).startswith("devices="))
    if isinstance(error, RankFailedError) and spawning:
        return (ProcessRaisedException, ProcessExitedException)
    cause: BaseException | None = error
    while isinstance(cause, CheckpointError):  # Lightning lets the error of torch or of the file system through
        cause = cause.__cause__
    met = tuple(kind for kind in (*_FROM_FILES, *_FROM_PICKLING) if isinstance(cause, kind))[:1]
    # We find most damage before torch can stumble over it.
    return met or (UnpicklingError,) * isinstance(error, DamagedCheckpointError)


@cache
def _joint_class(ours: type[BaseException], theirs: Kinds) -> type[BaseException]:
    plain = getattr(ours, "plain", ours)  # an error may pass here twice
    members = {"__module__": ours.__module__, "__reduce__": lambda error: (plain, error.args, vars(error))}
    return type(ours.__name__, (ours, *theirs), members | {"plain": plain})
