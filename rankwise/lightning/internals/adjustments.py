"""What we take over from Lightning on one trainer, for one call, inside the rank."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rankwise.lightning.internals import ecosystem, loaders, metrics, optimization, saving, signals
from rankwise.lightning.internals.patches import Patches

if TYPE_CHECKING:
    from rankwise.lightning.bridge import Bridge


@contextmanager
def adjusted(trainer: Any, bridge: Bridge) -> Iterator[None]:
    with Patches() as patches:
        for part in (optimization, metrics, loaders, saving, signals, ecosystem):
            part.install(trainer, bridge, patches)
        yield
