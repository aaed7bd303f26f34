"""The ports and sizes that a launcher's variables give, checked against each other and against the flags."""

from collections.abc import Mapping

from rankwise.clusters.base import Request, Topology
from rankwise.environment import optional_int
from rankwise.errors import ConfigurationError


def master_port(env: Mapping[str, str]) -> int | None:
    return optional_int(env, "MASTER_PORT", minimum=1, maximum=65535)


def derived_port(number: int) -> int:
    """A port for ranks that cannot agree on a free one: below the ephemeral range and torchrun's defaults."""
    return 18_000 + number % 11_003  # a prime, so that no stride of job ids repeats early


def require_below(name: str, value: int, limit_name: str, limit: int) -> None:
    if value >= limit:
        raise ConfigurationError(
            f"{name}={value} contradicts {limit_name}={limit}: ranks count from 0 to {limit - 1}. Correct one of them."
        )


def require_within(name: str, size: int, whole_name: str, whole: int) -> None:
    if size > whole:
        raise ConfigurationError(
            f"{name}={size} contradicts {whole_name}={whole}: a node cannot hold more ranks than the job. "
            "Correct one of them."
        )


def require_flags_match(request: Request, topology: Topology, *, launcher: str, per_node: str, nodes: str) -> None:
    """Refuse flags that contradict ranks which already run. ``per_node`` and ``nodes`` are the launcher's options."""
    if request.devices not in (None, topology.local_size):
        raise ConfigurationError(
            f"devices={request.devices}, but {launcher} started {topology.local_size} processes on this node. "
            f"Drop devices= to follow {launcher}, or launch with {per_node} {request.devices}."
        )
    if request.num_nodes not in (None, topology.num_nodes):
        raise ConfigurationError(
            f"num_nodes={request.num_nodes}, but {launcher} started processes on {topology.num_nodes}. "
            f"Drop num_nodes= to follow {launcher}, or launch with {nodes} {request.num_nodes}."
        )
