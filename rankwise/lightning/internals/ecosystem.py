"""Lightning's callbacks and tools under our strategies."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rankwise.lightning.internals.patches import Patches

if TYPE_CHECKING:
    from rankwise.lightning.bridge import Bridge


def install(trainer: Any, bridge: Bridge, patches: Patches) -> None:
    pass
