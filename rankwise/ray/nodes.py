"""What the cluster's nodes have, and what the autoscaler could add."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import ray
from ray._private.state import state

Resources = Mapping[str, float]


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    total: Resources
    free: Resources


def usable_nodes() -> list[Node]:
    """Those that are alive and not being drained."""
    free, draining = state.available_resources_per_node(), draining_nodes()
    return [
        Node(node["NodeID"], node["NodeManagerAddress"], node["Resources"], free.get(node["NodeID"], {}))
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] not in draining
    ]


def draining_nodes() -> set[str]:
    """Those that are about to be taken away, such as reclaimed spot instances."""
    return set(state.get_draining_nodes())


def how_many_fit(wanted: Resources, held: Resources) -> int:
    return min(int(held.get(name, 0) / amount + 1e-6) for name, amount in wanted.items())


def autoscaler_limit(wanted: Resources) -> float:
    """How many nodes with ``wanted`` the autoscaler may run. 0 without one."""
    return sum(count for resources, count in _node_types() if how_many_fit(wanted, resources))


def most_gpus() -> int:
    present = [node.total for node in usable_nodes()]
    possible = [resources for resources, count in _node_types() if count]
    return int(max((resources.get("GPU", 0) for resources in present + possible), default=0))


def _node_types() -> list[tuple[Resources, float]]:
    config = state.get_cluster_config()
    groups = [] if config is None else config.node_group_configs
    return [(dict(group.resources), math.inf if group.max_count < 0 else group.max_count) for group in groups]
