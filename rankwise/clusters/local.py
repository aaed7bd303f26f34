"""No scheduler: this machine, or several whose owner starts the script on each."""

from collections.abc import Mapping

from rankwise.clusters.base import LOOPBACK, Cluster, Layout, Request, Topology
from rankwise.clusters.variables import master_port, require_below
from rankwise.environment import optional_int
from rankwise.errors import OutsideJobError


class Local(Cluster):
    name = "local"
    priority = 0

    def detect(self, env: Mapping[str, str]) -> str:
        return "no launcher or scheduler was found"

    def layout(self, env: Mapping[str, str], request: Request) -> Layout:
        devices, nodes = request.devices or request.available, request.num_nodes or 1
        missing = [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if not env.get(name)]
        if nodes > 1 and missing:
            raise OutsideJobError(
                f"num_nodes={nodes}, but no scheduler was found and {', '.join(missing)} not set. On each node set "
                "MASTER_ADDR and MASTER_PORT (the first node's) and NODE_RANK, or start the job with torchrun or srun."
            )
        node_rank = optional_int(env, "NODE_RANK") or 0
        require_below("NODE_RANK", node_rank, "num_nodes", nodes)
        topology = Topology.first_of_node(node_rank, num_nodes=nodes, devices=devices)
        return Layout(topology=topology, address=env["MASTER_ADDR"] if nodes > 1 else LOOPBACK, port=master_port(env))


class Unplaced(Local):
    """Plans the first of several nodes, for a job that is yet to be submitted. Nothing may be launched with it."""

    def layout(self, env: Mapping[str, str], request: Request) -> Layout:
        return super().layout({"MASTER_ADDR": LOOPBACK, "MASTER_PORT": "1", "NODE_RANK": "0"}, request)
