"""Turning one rank's trouble with a checkpoint into the same error on all ranks."""

from collections.abc import Iterator
from contextlib import contextmanager

from rankwise.collectives import Collective
from rankwise.errors import CheckpointError

REMEDY = "Copy it again, or use an earlier checkpoint."


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    """Also a ``FileNotFoundError``, which is what code written for Lightning catches."""


class DamagedCheckpointError(CheckpointError):
    """What is stored is not what was saved, so trying again cannot help."""


class UnfinishedCheckpointError(DamagedCheckpointError):
    """Its save was killed, or is still under way. Only an object store shows such a checkpoint under its name."""


@contextmanager
def reported(verb: str, path: object, collective: Collective | None = None) -> Iterator[None]:
    """Raise ``CheckpointError`` with the path and the cause if the block fails, here or on any rank of ``collective``.

    With a collective the block must not communicate: a rank that fails would leave the others inside it.
    """
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    heading = f"Could not {verb} the checkpoint {str(path)!r}"
    if isinstance(error, CheckpointError) and str(error).startswith(heading) and collective is None:
        raise error
    own = None if error is None else (_cause_of(error).removeprefix(f"{heading}: "), _kind_of(error))
    everyone = collective.gather_objects(own) if collective is not None and collective.is_open else [own]
    failed = [(rank, failure) for rank, failure in enumerate(everyone) if failure is not None]
    if failed:
        rank, (cause, kind) = failed[0]
        where = "" if len(failed) == len(everyone) else f" on rank {rank}"
        raise kind(f"{heading}{where}: {cause}") from error


def _kind_of(error: BaseException) -> type[CheckpointError]:
    kinds = (MissingCheckpointError, UnfinishedCheckpointError, DamagedCheckpointError)
    return next((kind for kind in kinds if isinstance(error, kind)), CheckpointError)


def _cause_of(error: BaseException) -> str:
    if isinstance(error, CheckpointError):
        return str(error)
    # torch.save reports a full disk as "unexpected pos", with the real error behind it.
    behind = error.__context__
    if isinstance(error, RuntimeError) and isinstance(behind, OSError) and behind.errno:
        error = behind
    return f"{type(error).__name__}: {error}"
