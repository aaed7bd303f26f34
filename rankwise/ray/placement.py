"""Reserving room for the ranks, and saying what is missing while there is none."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from ray.util import get_current_placement_group, placement_group, placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup

from rankwise.errors import ConfigurationError
from rankwise.plan import Plan
from rankwise.rank_zero import log
from rankwise.ray.nodes import Node, Resources, autoscaler_limit, how_many_fit, usable_nodes

_SETTLE_SECONDS = 5.0
"""How long Ray may take to free what a job that has just ended held."""
_LISTED_NODES = 8


@dataclass(frozen=True)
class Placement:
    group: PlacementGroup
    bundles: list[int]
    """The bundle of each rank that is to start."""

    def nodes(self) -> list[str]:
        node_of = placement_group_table(self.group)["bundles_to_node_id"]
        return [node_of[bundle] for bundle in self.bundles]


@contextmanager
def reserved(plan: Plan, per_rank: Resources, *, is_restart: bool) -> Iterator[Placement]:
    if (given := _within_current_group(plan, per_rank)) is not None:
        yield given
        return
    with ExitStack() as held:
        yield _Request(plan, per_rank).wait(held, is_restart=is_restart)


def _within_current_group(plan: Plan, per_rank: Resources) -> Placement | None:
    """A Tune trial may have reserved room for its ranks. Its first bundle is the trial's own."""
    group = get_current_placement_group()
    if group is None or placement_group_table(group)["state"] != "CREATED":  # it may have lost a node
        return None
    room = [
        index for index, held in enumerate(group.bundle_specs) for _ in range(how_many_fit(per_rank, held)) if index
    ]
    return Placement(group, room[: plan.world_size]) if len(room) >= plan.world_size else None


class _Request:
    """One bundle a node, each on a node of its own."""

    def __init__(self, plan: Plan, per_rank: Resources) -> None:
        self._options, self._devices = plan.options, plan.layout.topology.local_size
        self._most, self._least = plan.num_nodes, plan.options.min_nodes or plan.num_nodes
        self._bundle = {name: amount * self._devices for name, amount in per_rank.items()}

    def wait(self, held: ExitStack, *, is_restart: bool) -> Placement:
        """``held`` removes the group. After a loss the cluster may be too small only until the node is replaced."""
        start, next_report = time.monotonic(), min(_SETTLE_SECONDS, self._options.report_after)
        group: PlacementGroup | None = None
        while group is None or not group.wait(0.5):
            waited, nodes = time.monotonic() - start, usable_nodes()
            large = [node for node in nodes if how_many_fit(self._bundle, node.total)]
            free = [node for node in large if how_many_fit(self._bundle, node.free)]
            if len(large) < self._least and not is_restart and autoscaler_limit(self._bundle) < self._least:
                raise ConfigurationError(
                    f"{self._shortage(nodes, len(large), len(free))} Add nodes, or lower num_nodes= or devices=."
                )
            if waited > self._options.timeout:
                raise ConfigurationError(
                    f"{self._shortage(nodes, len(large), len(free))} It has waited for {self._options.timeout:g} s. "
                    "Add or free nodes, raise timeout=, or pass min_nodes= to make do with fewer."
                )
            if waited > next_report:
                next_report = waited + self._options.report_after
                log.warning("rankwise: waiting for Ray. %s", self._shortage(nodes, len(large), len(free)))
            count = max(self._least, min(self._most, len(large if waited < _SETTLE_SECONDS else free)))
            if group is None or (count != group.bundle_count and not group.wait(0.1)):
                held.close()
                group = placement_group([self._bundle] * count, strategy="STRICT_SPREAD")
                held.callback(remove_placement_group, group)
        return Placement(group, [bundle for bundle in range(group.bundle_count) for _ in range(self._devices)])

    def _shortage(self, nodes: list[Node], large: int, free: int) -> str:
        flag = "num_nodes" if self._least == self._most else "min_nodes"
        each = " and ".join(f"{amount:g} {name}" for name, amount in self._bundle.items())
        listed = "; ".join(f"{node.address} has {self._holdings(node)}" for node in nodes[:_LISTED_NODES])
        return (
            f"{flag}={self._least} and devices={self._devices} need {self._least} "
            f"node{'' if self._least == 1 else 's'} with {each}. Of the Ray cluster's {len(nodes)}, {large} "
            f"{'is' if large == 1 else 'are'} that large and {free} free ({listed}"
            f"{'; ...' if len(nodes) > _LISTED_NODES else ''})."
        )

    def _holdings(self, node: Node) -> str:
        return ", ".join(
            f"{node.free.get(name, 0):g} of {node.total[name]:g} {name} free" if name in node.total else f"no {name}"
            for name in self._bundle
        )
