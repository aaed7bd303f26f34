"""Reading a DeepSpeed config, from a file as people save it or from a dict."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankwise.errors import ConfigurationError

Config = dict[str, Any]

MAX_BYTES = 2**20
MAX_DEPTH = 32
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_TOKENS = re.compile(rf"{_STRING}|[\[\]{{}}:]|NaN|-?Infinity")
_HINTS = (
    (r"//|/\*|#", "JSON has no comments."),
    (r"['\u2018\u2019\u201c\u201d]", 'JSON needs straight double quotes (").'),
    (r"True|False|None", "JSON spells these true, false and null."),
    (r",?\s*[\]}]", "Look for a trailing comma or a missing value."),
    (r"\\", "Write a backslash twice."),
    (r"```", "Remove the Markdown fence."),
    (r"\u00a0", "That is a no-break space: use a plain one."),
)


def read_config(path: str | os.PathLike[str], source: str) -> Config:
    """The object in a JSON file. ``source`` is how errors name it."""
    text = _read_text(Path(path), source)
    try:
        _scan(text)
        config = json.loads(text)
    except json.JSONDecodeError as error:
        hint = next((hint for pattern, hint in _HINTS if re.match(pattern, text[error.pos :])), "Correct it there.")
        raise ConfigurationError(
            f"{source}, line {error.lineno}, column {error.colno}: {error.msg.removesuffix(' at')}. {hint}"
        ) from None
    except ValueError as error:  # an integer with more digits than Python converts
        raise ConfigurationError(f"{source} holds a number that cannot be read: {error}.") from None
    if not isinstance(config, dict):
        raise ConfigurationError(
            f"{source} holds a JSON {type(config).__name__}. A config is one object, as in "
            '{"zero_optimization": {"stage": 2}}.'
        )
    return normalised(config, source)


def normalised(config: Mapping[str, Any], source: str) -> Config:
    """A deep copy in plain containers. Numbers such as 5e8 become integers, which is what sizes have to be."""

    def copy(value: object, path: tuple[str, ...]) -> Any:
        if len(path) > MAX_DEPTH:
            raise ConfigurationError(f"{source} nests deeper than {MAX_DEPTH} levels at {path[0]!r}. Flatten it.")
        if isinstance(value, Mapping):
            return {str(key): copy(item, (*path, str(key))) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, (*path, str(index))) for index, item in enumerate(value)]
        if isinstance(value, float):
            if not math.isfinite(value):
                raise ConfigurationError(f"{source} has {'.'.join(path)}={value}. Give a finite number.")
            # Optimizers insist on floats for their betas.
            return int(value) if value.is_integer() and path[0] != "optimizer" else value
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return dict(copy(config, ()))


def _read_text(path: Path, source: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigurationError(
            f"{source} cannot be read: {getattr(error, 'strerror', None) or error} (looked for {path.absolute()}). "
            "Give the path of a JSON file, or a dict."
        ) from None
    if len(data) > MAX_BYTES:
        raise ConfigurationError(
            f"{source} is larger than the limit of {MAX_BYTES // 2**20} MiB. Check that it is the config file."
        )
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(encoding, "replace")
        line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
        raise ConfigurationError(
            f"{source}, line {line}, column {column}: this is not {encoding} text. Save the file as UTF-8."
        ) from None
    if not text.strip():
        raise ConfigurationError(f"{source} is empty. Write a JSON object there, or drop the config.")
    return re.sub(r"\r\n?", "\n", text)


def _scan(text: str) -> None:
    """Find what ``json`` accepts or crashes on, with its position: deep nesting, repeated keys and NaN."""
    keys: list[set[str]] = []
    previous = None
    for token in _TOKENS.finditer(text):
        found = token.group()
        if found in ("[", "{"):
            keys.append(set())
            if len(keys) > MAX_DEPTH:
                raise json.JSONDecodeError(f"nested deeper than the limit of {MAX_DEPTH} levels", text, token.start())
        elif found in ("]", "}"):
            del keys[-1:]
        elif found == ":" and keys and previous is not None and previous.group().startswith('"'):
            if previous.group() in keys[-1]:
                raise json.JSONDecodeError(f"the key {previous.group()} appears twice", text, previous.start())
            keys[-1].add(previous.group())
        elif found.endswith(("NaN", "Infinity")) and not found.startswith('"'):
            raise json.JSONDecodeError(f"{found} is not a JSON number", text, token.start())
        previous = token
