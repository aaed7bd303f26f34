"""Comparing a module's hyperparameters with a checkpoint's."""

import dataclasses
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace


def changes(saved: object, present: object) -> list[str]:
    """A phrase for each plain value that both hold, and that differs. Never raises: it must not block a resume."""
    with suppress(Exception):
        before = dict(_plain_values(saved))
        return [
            f"{name} was {before[name]} and is {now}"
            for name, now in _plain_values(present)
            if name and before.get(name, now) != now
        ]
    return []


def _plain_values(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and omegaconf.OmegaConf.is_config(value):
        value = omegaconf.OmegaConf.to_container(value, resolve=False)  # resolving can fail, or show a secret
    elif isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        if all(map(_is_scalar, value)):
            yield name, repr(list(value))
            return
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _plain_values(member, f"{name}.{key}" if name else str(key))
    elif _is_scalar(value):
        yield name, repr(value)


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, int | float | str)
