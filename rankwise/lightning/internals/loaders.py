"""Lightning's loops on our loaders."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rankwise.lightning.internals.patches import Patches

if TYPE_CHECKING:
    from rankwise.lightning.bridge import Bridge


def install(trainer: Any, bridge: Bridge, patches: Patches) -> None:
    pass


def process(bridge: Bridge, loader: Any) -> Any:
    return bridge.core.feed.split(loader, train=bridge.lightning_module.trainer.training)
