"""The variables that tell a process, and the programs in it, which rank it is."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from rankwise.clusters.base import Layout, Topology

_MEMBERSHIP = "RANKWISE_MEMBERSHIP"


@dataclass(frozen=True)
class Membership:
    """The job that this process already belongs to. A later plan in the process must fit that job."""

    cluster: str
    layout: Layout

    def variables(self) -> dict[str, str]:
        """Ours, and the usual ones that engines, Lightning and users' code read."""
        topology = self.layout.topology
        usual = {
            "RANK": topology.rank,
            "WORLD_SIZE": topology.world_size,
            "LOCAL_RANK": topology.local_rank,
            "LOCAL_WORLD_SIZE": topology.local_size,
            "NODE_RANK": topology.node_rank,
            "MASTER_ADDR": self.layout.address,
            "MASTER_PORT": self.layout.port,
        }
        return {_MEMBERSHIP: json.dumps(asdict(self))} | {
            name: str(value) for name, value in usual.items() if value is not None
        }

    @classmethod
    def read(cls, env: Mapping[str, str]) -> Membership | None:
        if _MEMBERSHIP not in env:
            return None
        record = json.loads(env[_MEMBERSHIP])
        layout = record["layout"]
        return cls(record["cluster"], Layout(**layout | {"topology": Topology(**layout["topology"])}))
