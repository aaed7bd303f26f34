"""What ``rankwise.Fabric`` adds to Lightning's, for either namespace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rankwise.accelerators import Accelerator
from rankwise.lightning import registration
from rankwise.lightning.internals.fabric.adapter import Adapter, construct
from rankwise.lightning.internals.fabric.namespace import FabricNamespace
from rankwise.strategies import Strategy


class DropInFabric(Adapter):
    """The first base of each namespace's Fabric. ``Any`` stands for classes that each namespace has its own of."""

    def __init__(
        self,
        *,
        accelerator: str | Accelerator | Any = "auto",
        strategy: str | Strategy | Any = "auto",
        devices: Sequence[int] | str | int = "auto",
        num_nodes: int = 1,
        precision: int | str | None = None,
        plugins: list[Any] | Any | None = None,
        callbacks: list[Any] | Any | None = None,
        loggers: list[Any] | Any | None = None,
        **options: Any,
    ) -> None:
        flags = {
            "accelerator": accelerator,
            "strategy": strategy,
            "devices": devices,
            "num_nodes": num_nodes,
            "precision": precision,
            "plugins": plugins,
            "callbacks": callbacks,
            "loggers": loggers,
        }
        stock = FabricNamespace.of(type(self)).fabric("fabric").Fabric
        construct(self, stock.__init__, flags, options, registration.overrides())
