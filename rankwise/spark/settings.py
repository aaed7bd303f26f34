"""The values of the Estimator's params, checked. A param grid sets them without passing through a constructor."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from rankwise.errors import ConfigurationError
from rankwise.spark.table import locate


@dataclass(frozen=True, kw_only=True)
class Settings:
    feature_cols: list[str]
    label_cols: list[str]
    validation: float | str | None
    batch_size: int
    num_workers: int
    store: str
    trainer_args: Mapping[str, Any]
    shuffle: bool
    seed: int
    loader_workers: int

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Settings:
        features = _names("feature_cols", given["feature_cols"])
        if not features:
            raise ConfigurationError("feature_cols names no column. Pass a list, as in feature_cols=['features'].")
        flags = {} if given["trainer_args"] is None else given["trainer_args"]
        if not isinstance(flags, Mapping):
            raise ConfigurationError(f"trainer_args={flags!r} is not a dict. Pass one like {{'max_epochs': 3}}.")
        if not isinstance(given["shuffle"], bool):
            raise ConfigurationError(f"shuffle={given['shuffle']!r} is not a boolean. Pass True or False.")
        return cls(
            feature_cols=features,
            label_cols=_names("label_cols", given["label_cols"]),
            validation=_validation(given["validation"]),
            batch_size=whole_number("batch_size", given["batch_size"], minimum=1),
            num_workers=whole_number("num_workers", given["num_workers"], minimum=1),
            store=_store(given["store"]),
            trainer_args=flags,
            shuffle=given["shuffle"],
            seed=whole_number("seed", given["seed"], minimum=0),
            loader_workers=whole_number("loader_workers", given["loader_workers"], minimum=0),
        )


def whole_number(name: str, value: object, *, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ConfigurationError(f"{name}={value!r} is not a whole number of at least {minimum}. Pass one that is.")
    return int(value)


def _names(argument: str, value: object) -> list[str]:
    names = [value] if isinstance(value, str) else [] if value is None else value
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise ConfigurationError(f"{argument}={value!r} is not a list of column names. Pass one like ['a', 'b'].")
    return list(dict.fromkeys(names))


def _validation(value: object) -> float | str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise ConfigurationError(
            f"validation={value!r} is neither a fraction nor a column's name. Pass a number from 0 to below 1, as in "
            "0.1, or the name of a boolean column."
        )
    return float(value) or None


def _store(value: object) -> str:
    folder = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(folder, str) or not folder:
        raise ConfigurationError(
            f"store={value!r} is not a folder. Pass a path or an fsspec URL that the driver and all executors can "
            "write, as in '/mnt/shared/runs' or 's3://bucket/runs'."
        )
    system, path = locate(folder)
    # No file:// URL: ModelCheckpoint would take it for a relative path.
    return os.path.abspath(os.path.expanduser(path)) if isinstance(system, LocalFileSystem) else folder
