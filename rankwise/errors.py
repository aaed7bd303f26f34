"""The errors that rankwise raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class RankwiseError(RuntimeError):
    """The base of every error that rankwise raises on purpose."""


class ConfigurationError(RankwiseError):
    """Flags, environment or model ask for something that cannot be done. Names the value, the cause and the fix."""


class OutsideJobError(ConfigurationError):
    """Several nodes were asked for, and nothing says where they are."""


class CheckpointError(RankwiseError):
    """A checkpoint could not be written or read. Raised on every rank."""


class RankFailedError(RankwiseError):
    """Another process of the job raised or died. The message holds its traceback."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: its closest match, if any, and the choices."""
    choices = sorted(known)
    closest = get_close_matches(name.lower(), choices, n=1)
    hint = f"Did you mean {closest[0]!r}? " if closest else ""
    return f"{hint}Choose from: {', '.join(choices)}."
