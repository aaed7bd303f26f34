"""Why a job ends, in a form that can travel between processes."""

from __future__ import annotations

import re
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from rankwise.diagnostics import frames, stacks, wording
from rankwise.errors import CheckpointError, ConfigurationError, RankFailedError

_TRANSPORT_ERRORS = ("DistError", "HorovodInternalError", "RankFailedError")
_TRANSPORT_TEXT = re.compile(r"gloo/transport|NCCL (error|communicator)|(closed|reset) by peer|Horovod has been shut")
_LONGEST_DETAILS = 50_000
_MEMORY = "That is most often the kernel or the scheduler, when memory has run out"


@dataclass(frozen=True, kw_only=True)
class Cause:
    kind: Literal["died", "stuck", "raised", "echo"]
    """ "echo" is an error from the transport, which most likely only follows from another rank's fault."""
    rank: int | None
    summary: str
    """One sentence, to follow "The job ended because"."""
    details: str = ""
    fatal: bool = True
    """False for an exception that the script may still catch, on every rank."""
    launch: int = 0
    status: int | None = None
    """The exit status, if known. Negative for a signal."""
    silent: tuple[int, ...] = ()
    """The ranks that do not answer, and so may not end by themselves."""
    error_type: str | None = None
    """Set for the errors that a spawning caller raises again as they were."""
    message: str = ""
    line: str = ""
    """The user's line under which the exception was raised."""

    @property
    def last_line(self) -> str:
        return f"The job ended because {self.summary}"

    def error(self) -> RankFailedError:
        return RankFailedError("\n".join(filter(None, [self.details, self.last_line])), self.rank)

    def error_for_caller(self) -> BaseException:
        """What the process that spawned the ranks raises."""
        module, _, name = (self.error_type or ":").partition(":")
        if self.error_type is None:
            return self.error()
        error: BaseException
        if name == "KeyboardInterrupt":
            error = KeyboardInterrupt()
        else:
            error = getattr(sys.modules["rankwise.errors"], name.partition("/")[0])(self.message)
            with suppress(Exception):  # a subclass, if the caller knows it and can build it from the message
                error = getattr(sys.modules[module], name.partition("/")[2])(self.message)
        if isinstance(error, RankFailedError):
            error.rank = self.rank
            return error
        error.__cause__ = RankFailedError(self.details, self.rank)
        error.__dict__["__notes__"] = [f"Raised on rank {self.rank}."]
        return error


def raised(error: BaseException, rank: int, launch: int = 0) -> Cause:
    text = "".join(traceback.format_exception(error)).rstrip()
    headline = f"{type(error).__name__}: {error}".strip().splitlines()[0].removesuffix(":")
    if wording.MISMATCH in headline:  # its further lines say who was where
        headline = f"{type(error).__name__}: {error}"
    cause = Cause(
        kind="echo" if _is_echo(error) else "raised",
        rank=rank,
        summary=f"rank {rank} raised {headline[:4000]}",
        details=f"rank {rank} failed:\n{text[-_LONGEST_DETAILS:]}",
        fatal=_is_echo(error) or not isinstance(error, Exception),
        launch=launch,
        message=str(error)[:_LONGEST_DETAILS],
        line=stacks.user_line(frames.of_error(error)),
    )
    if isinstance(error, KeyboardInterrupt):
        return replace(interrupted(rank), details=cause.details, launch=launch)
    for base in (ConfigurationError, CheckpointError):
        if isinstance(error, base):
            return replace(cause, error_type=f"{type(error).__module__}:{base.__name__}/{type(error).__name__}")
    return cause


def interrupted(rank: int) -> Cause:
    return Cause(
        kind="raised", rank=rank, summary=f"rank {rank} was interrupted.", error_type="builtins:KeyboardInterrupt"
    )


def died(rank: int, status: int | None = None, last_seen: str = "") -> Cause:
    if status is None:
        what = f"ended without a word, or its host became unreachable. If it was killed by SIGKILL: {_MEMORY.lower()}."
    elif status >= 0:
        what = f"exited with status {status}."
    else:
        what = f"was killed by {_signal_name(-status)}." + (f" {_MEMORY}." if status == -signal.SIGKILL else "")
    details = f"rank {rank} was last seen at {last_seen}" if last_seen else ""
    return Cause(kind="died", rank=rank, summary=f"rank {rank} {what}", details=details, status=status)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _is_echo(error: BaseException | None) -> bool:
    for _ in range(10):  # a chain can be a cycle
        if error is None:
            break
        if any(kind.__name__ in _TRANSPORT_ERRORS for kind in type(error).__mro__):
            return True
        if isinstance(error, RuntimeError) and _TRANSPORT_TEXT.search(str(error)):
            return True
        error = error.__cause__
    return False
