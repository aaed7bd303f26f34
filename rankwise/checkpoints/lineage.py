"""Telling a checkpoint of this job's earlier attempts from any other."""

import os
from collections.abc import Mapping
from typing import Any
from uuid import uuid4

from rankwise.clusters.base import Layout
from rankwise.collectives.base import Collective

# Both describe the process, and an agent starts new processes for every attempt.
_agents: set[str] = set()
_incarnation = uuid4().hex


def can_restart(layout: Layout) -> bool:
    return layout.job_id is not None or layout.agent is not None


def meet_agents(layout: Layout, collective: Collective) -> None:
    """Collective: learn every node's agent, since after a restart rank zero may be under another."""
    if layout.agent is not None and layout.topology.num_nodes > 1:
        _agents.update(agent for agent in collective.gather_objects(layout.agent) if agent)


def origin(layout: Layout) -> dict[str, Any] | None:
    """What a checkpoint records of the attempt that wrote it. Only rank zero's counts."""
    if not can_restart(layout):
        return None
    return {
        "job": layout.job_id,
        "requeues": layout.requeues,
        "agents": [] if layout.agent is None else sorted({layout.agent, *_agents}),
        "process": None if layout.agent is None else f"{_incarnation}-{os.getpid()}",
    }


def descends(layout: Layout, earlier: Mapping[str, Any] | None) -> bool:
    """On rank zero: whether ``earlier`` is the origin of an earlier attempt of this job."""
    now = origin(layout)
    if now is None or not earlier:
        return False
    if now["job"] is not None and now["job"] == earlier["job"] and earlier["requeues"] < now["requeues"]:
        return True
    return now["process"] != earlier["process"] and not set(now["agents"]).isdisjoint(earlier["agents"])
