"""What the user asked for."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

from rankwise.accelerators import Accelerator
from rankwise.clusters import Cluster
from rankwise.errors import ConfigurationError
from rankwise.precision import Precision
from rankwise.strategies import Strategy


@dataclass(frozen=True, kw_only=True)
class Flags:
    """The arguments of ``rankwise.connect``."""

    strategy: str | Strategy = "auto"
    accelerator: str | Accelerator = "auto"
    devices: int | str | Sequence[int] = "auto"
    num_nodes: int | None = None
    precision: int | str | Precision | None = None
    sync_batchnorm: bool = False
    cluster: str | Cluster = "auto"
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, base in (("strategy", Strategy), ("accelerator", Accelerator), ("cluster", Cluster)):
            if not isinstance(value := getattr(self, name), str | base):
                raise ConfigurationError(
                    f"{name}={value!r} is neither a name nor an instance of rankwise.{base.__name__}. Pass either."
                )
        if not isinstance(self.precision, int | str | Precision | None):
            raise ConfigurationError(f"precision={self.precision!r} is not a name. Pass one like 'bf16-mixed'.")
        if self.num_nodes is not None and (type(self.num_nodes) is not int or self.num_nodes < 1):
            raise ConfigurationError(f"num_nodes={self.num_nodes!r} is not a count. Pass a whole number from 1 up.")
        if not isinstance(self.sync_batchnorm, bool):
            raise ConfigurationError(f"sync_batchnorm={self.sync_batchnorm!r} is not a boolean. Pass True or False.")


@dataclass(frozen=True)
class DeviceChoice:
    """The ``devices`` flag, parsed. With neither field set, it was left open."""

    count: int | None = None
    indices: tuple[int, ...] | None = None


def parse_devices(given: object) -> DeviceChoice:
    def refuse(cause: str) -> ConfigurationError:
        return ConfigurationError(
            f"devices={given!r} {cause}. Pass 'auto', -1 for all, a count like 2, or indices like [0, 2] or '0,2'."
        )

    def whole(item: object) -> int:
        with suppress(TypeError, ValueError):
            if isinstance(item, str | SupportsIndex) and not isinstance(item, bool):
                return int(item) if isinstance(item, str) else operator.index(item)
        raise refuse(f"holds {item!r}, which is not a whole number")

    if is_auto(given):
        return DeviceChoice()
    listed = given
    if isinstance(given, str) and ("," in given or "[" in given):
        listed = given.strip().removeprefix("[").removesuffix("]").strip().removesuffix(",").split(",")
    if isinstance(listed, Sequence) and not isinstance(listed, str | bytes):
        indices = tuple(whole(item) for item in listed)
        if not indices or min(indices) < 0:
            raise refuse("has a negative index" if indices else "names no device")
        return DeviceChoice(len(indices), indices)
    count = whole(given)
    if count == 0:
        raise refuse("asks for no device (the first GPU is [0], and the CPU is accelerator='cpu')")
    if count < -1:
        raise refuse("is negative")
    return DeviceChoice(None if count == -1 else count)


def is_auto(flag: object) -> bool:
    return isinstance(flag, str) and flag.strip().lower() == "auto"
