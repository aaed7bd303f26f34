"""The interface of a cluster, and the facts that it reports."""

from __future__ import annotations

import ipaddress
import re
import socket
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from rankwise.errors import ConfigurationError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class Topology:
    """One rank's place in the job. Nodes may have different numbers of ranks."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    node_rank: int = 0
    num_nodes: int = 1

    def __post_init__(self) -> None:
        if not (
            0 <= self.rank < self.world_size
            and 0 <= self.local_rank < self.local_size <= self.world_size
            and 0 <= self.node_rank < self.num_nodes <= self.world_size
        ):
            raise ConfigurationError(
                f"{self} contradicts itself: each rank must be below its size, and no size above the world size. "
                "Check the launcher's environment variables."
            )

    def sibling(self, local_rank: int) -> Topology:
        """Another rank of this node, where a node's ranks are consecutive."""
        return replace(self, rank=self.rank - self.local_rank + local_rank, local_rank=local_rank)

    @classmethod
    def first_of_node(cls, node_rank: int, *, num_nodes: int, devices: int) -> Topology:
        """A node's first rank, where every node runs ``devices`` ranks."""
        return cls(
            rank=node_rank * devices,
            world_size=num_nodes * devices,
            local_size=devices,
            node_rank=node_rank,
            num_nodes=num_nodes,
        )


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user's flags ask of a cluster. None means that the flag was left open."""

    devices: int | None = None
    num_nodes: int | None = None
    available: int = 1
    """The devices to use on a node where neither the flags nor the cluster say."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What ``Cluster.layout`` returns: this process's place in the job, and how to reach the others."""

    topology: Topology
    """This process, or the node's first rank where the ranks are still to be started."""
    external: bool = False
    """True when every rank has been started already, by srun or torchrun for example."""
    address: str = LOOPBACK
    port: int | None = None
    """Where rank zero awaits the others. None lets the launcher take a free port, on one node."""
    store_is_served: bool = False
    """True when the launcher already serves a TCP store at that address."""
    devices_are_bound: bool = False
    """True when each rank sees only its own GPU."""
    devices_overlap: bool = False
    """True when ranks are bound in groups, each of which sees the GPUs of one socket."""
    device: int | None = None
    """The index of the GPU that the scheduler gave to this rank, where that need not be its local rank."""
    cores: int | None = None
    """The CPU cores that the scheduler gave to this rank alone."""
    identity: str = ""
    """What all ranks of this run of the job know, and no neighbouring job does. They prove it when they meet."""
    job_id: str | None = None
    """The scheduler's name for the job: the same after a requeue, and never that of another job."""
    requeues: int = 0
    """How often the scheduler has started the job over. Such a job resumes from its own checkpoints."""
    agent: str | None = None
    """Names the process that restarts this node's ranks, such as torchrun. No other process ever has that name."""
    attempt: int = 0
    """How often that process has restarted them after a failure."""

    def __post_init__(self) -> None:
        if self.topology.num_nodes > 1 or self.store_is_served:  # otherwise the ranks meet on loopback
            object.__setattr__(self, "address", _host_in(self.address))


def _host_in(text: str) -> str:
    host = text.strip()  # a file that was saved on Windows leaves a carriage return
    labels = host.removesuffix(".").split(".")
    try:
        if not all(re.fullmatch(r"(?!-)[\w-]{1,63}(?<!-)", label) for label in labels):
            return str(ipaddress.IPv6Address(host.removeprefix("[").removesuffix("]")))
        if len(labels) > 1 and labels[-1].isdecimal():  # no domain ends in a number
            socket.inet_aton(host)
        return host
    except (ValueError, OSError):
        raise ConfigurationError(
            f"Rank 0's address, {text!r}, is no host name or IP address. Set MASTER_ADDR to one host, as in node1 or "
            "10.0.0.1, without quotes, a scheme or a list. The port belongs in MASTER_PORT."
        ) from None


class Cluster(ABC):
    """A way in which processes get started. It reads the mapping that it is given, never ``os.environ``."""

    name: ClassVar[str] = "custom"
    priority: ClassVar[int] = 100
    """Among the clusters that detect themselves, the highest wins: the innermost launcher should."""
    auto_strategy: ClassVar[str | None] = None
    """What ``strategy="auto"`` means here, if not the accelerator's choice."""

    @abstractmethod
    def detect(self, env: Mapping[str, str]) -> str | None:
        """The evidence that this cluster started the process, as in "RANK is set", or None."""

    def keeps_to_cpu(self, env: Mapping[str, str]) -> bool:
        """True where the scheduler gave this process no device, although it may see other jobs'."""
        return False

    @abstractmethod
    def layout(self, env: Mapping[str, str], request: Request) -> Layout:
        """Combine the environment with the flags. Raise ``ConfigurationError``, showing both, where they differ."""
