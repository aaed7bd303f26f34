"""SLURM's compressed lists: hosts like ``a[01-03,7],b[1-2]x[3-4]``, and counts like ``2(x3),1``."""

import math
import re
from collections.abc import Iterator
from itertools import product

from rankwise.errors import ConfigurationError

MAX_HOSTS = 65_536
_MAX_CHARACTERS = 2**20
_MAX_NAME = 255

_SEPARATORS = re.compile(r"[\s,]*")
_PIECE = re.compile(r"([\w.:-]+)|\[([^\[\]]*)\]", re.ASCII)
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?", re.ASCII)
_REPEATED = re.compile(r"([1-9]\d{0,8})(?:\(x([1-9]\d{0,17})\))?", re.ASCII)

Ranges = list[tuple[range, int]]  # numbers, and the width that they are padded to
Pattern = list[str | Ranges]


def expand_hosts(name: str, text: str) -> list[str]:
    """The hosts in ``text``, in order. ``name`` is the variable that held it. Counts before it expands."""
    try:
        patterns = list(_patterns(text))
        count = sum(math.prod(_choices(piece) for piece in pattern) for pattern in patterns)
        if not 0 < count <= MAX_HOSTS:
            raise ValueError(f"it names {count} hosts, and rankwise takes from 1 to {MAX_HOSTS}")
    except ValueError as error:
        raise ConfigurationError(
            f"{name}={_shown(text)} is not a usable host list: {error}. Correct it to a list like 'gpu[01-03,7],cpu1'."
        ) from None
    return ["".join(parts) for pattern in patterns for parts in product(*map(_spelled, pattern))]


def expand_counts(name: str, text: str) -> list[int]:
    """One count for each node."""
    counts: list[int] = []
    for item in text.split(","):
        match = _REPEATED.fullmatch(item.strip())
        if match is None:
            raise ConfigurationError(f"{name}={_shown(text)} is malformed. Correct it to counts like '4' or '2(x3),1'.")
        repeats = int(match[2] or 1)
        if len(counts) + repeats > MAX_HOSTS:
            raise ConfigurationError(f"{name}={_shown(text)} counts more than {MAX_HOSTS} nodes. Use fewer.")
        counts += [int(match[1])] * repeats
    return counts


def _patterns(text: str) -> Iterator[Pattern]:
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"it is longer than {_MAX_CHARACTERS} characters")
    position = 0
    while (separators := _SEPARATORS.match(text, position)) and (position := separators.end()) < len(text):
        pattern: Pattern = []
        length = 0
        while match := _PIECE.match(text, position):
            piece = match[1] or [_range(item) for item in match[2].split(",")]
            length += len(piece) if isinstance(piece, str) else max(width for _, width in piece)
            if length > _MAX_NAME:
                raise ValueError(f"a name is longer than {_MAX_NAME} characters")
            pattern.append(piece)
            position = match.end()
        if not pattern:
            raise ValueError(f"{text[position]!r} at position {position + 1} is out of place")
        yield pattern


def _range(item: str) -> tuple[range, int]:
    match = _RANGE.fullmatch(item.strip())
    if match is None or not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise ValueError(f"{_shown(item)} is neither a number nor a rising range")
    return numbers, len(match[1])


def _choices(piece: str | Ranges) -> int:
    return 1 if isinstance(piece, str) else sum(len(numbers) for numbers, _ in piece)


def _spelled(piece: str | Ranges) -> list[str]:
    if isinstance(piece, str):
        return [piece]
    return [str(number).zfill(width) for numbers, width in piece for number in numbers]


def _shown(text: str) -> str:
    return repr(text if len(text) <= 100 else f"{text[:100]}...")
