"""What the connector decided, and why."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from rankwise.accelerators import Accelerator
    from rankwise.clusters import Cluster, Layout
    from rankwise.options import Options
    from rankwise.precision import Precision

_FUSED = "Adam and AdamW, if left at their defaults, use the fused kernel (fused_optimizer=False opts out)"


@dataclass(frozen=True, kw_only=True)
class Parts:
    """The objects behind a plan's names."""

    accelerator: Accelerator
    cluster: Cluster
    precision: Precision


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that is decided before a process starts. It is ``strategy.plan``, and cannot be changed.

    ``strategy``, ``accelerator``, ``cluster``, ``launcher`` and ``precision`` hold the names that were chosen.
    """

    strategy: str
    distributed_type: str
    """The engine family: "single_device", "ddp", "deepspeed", "fsdp" and so on."""
    accelerator: str
    devices: tuple[int, ...]
    """The device index of each rank on this node."""
    cluster: str
    launcher: str
    precision: str
    sync_batchnorm: bool
    fused_optimizer: bool
    """Whether Adam and AdamW use the fused kernel where it is safe."""
    threads: int | None
    """CPU threads for each rank, or None to leave them as they are."""
    remote: bool = False
    """The launcher places the ranks on other machines. Until it has, ``layout`` and ``devices`` give only counts."""
    layout: Layout
    options: Options
    """The options that were given, with defaults for the rest."""
    reasons: Mapping[str, str] = field(hash=False)
    """Why, by field name, for each choice that the user left open."""
    parts: Parts = field(compare=False, repr=False)

    @property
    def world_size(self) -> int:
        """The number of ranks on all nodes."""
        return self.layout.topology.world_size

    @property
    def num_nodes(self) -> int:
        """The number of nodes."""
        return self.layout.topology.num_nodes

    @property
    def compute_dtype(self) -> torch.dtype | None:
        return self.parts.precision.compute_dtype

    def describe(self, notes: Mapping[str, str] | None = None) -> str:
        """The lines that rank zero prints at the start. ``notes`` adds the strategy's own."""
        lines = {
            "strategy": self._explained(self.strategy, "strategy"),
            "devices": self._explained(f"{len(self.devices)} x {self.accelerator}", "accelerator", "devices")
            + (f", {_count(self.threads, 'thread')} a rank" if self.threads else ""),
            "cluster": self._explained(f"{self.cluster}, {self.launcher} launcher", "cluster"),
            "precision": self.precision + (", synchronised BatchNorm" if self.sync_batchnorm else ""),
            **({"optimizer": _FUSED} if self.fused_optimizer else {}),
            **({"memory": self.reasons["memory"].replace("\n", "\n" + " " * 13)} if "memory" in self.reasons else {}),
            **(notes or {}),
        }
        heading = f"rankwise: {_count(self.world_size, 'rank')} on {_count(self.num_nodes, 'node')}"
        return "\n".join([heading, *(f"  {label:<10} {text}" for label, text in lines.items())])

    def _explained(self, text: str, *choices: str) -> str:
        reasons = [self.reasons[choice] for choice in choices if choice in self.reasons]
        return f"{text} ({'; '.join(reasons)})" if reasons else text


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
