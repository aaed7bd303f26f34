"""What is planned for, and the ways in which a step may be varied."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from rankwise.clusters import Topology
from rankwise.estimation.recording import Trace
from rankwise.options import Options
from rankwise.precision import Precision
from rankwise.strategies import FSDP

# The rest is for CUDA's context, the libraries' workspaces, NCCL and fragmentation, none of which is a tensor.
USABLE_SHARE_OF_GPU = 0.9


@dataclass(frozen=True, kw_only=True)
class Job:
    topology: Topology
    on_gpu: bool
    precision: Precision
    memory: int | None
    """Of one device."""
    host_memory: int | None = None
    """One rank's share, where it is known."""
    options: Options = field(default_factory=Options)

    @property
    def limit(self) -> int | None:
        """What tensors may take."""
        return self.memory and int(self.memory * (USABLE_SHARE_OF_GPU if self.on_gpu else 1))


@dataclass(frozen=True, kw_only=True)
class Variation:
    sharder: FSDP | None = None
    """Whose policies pick the units and what is recomputed, if not the default's."""
    recomputed: bool = False
    narrowed: bool = False
    """The weights have the dtype that a mixed precision computes in, as under ZeRO."""
    micro_batch_size: int | None = None
    global_batch_size: int | None = None


Tracer = Callable[[Variation], Trace]


def readable(size: float) -> str:
    if size < 1024:
        return f"{size:.0f} B"
    unit = next((power for power in (4, 3, 2) if size >= 1024**power), 1)
    return f"{size / 1024**unit:.1f} {'KMGT'[unit - 1]}iB"
