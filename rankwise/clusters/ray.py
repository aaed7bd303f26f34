"""A worker of Ray's: one rank of a ``TorchTrainer``, or a task, an actor or a Tune trial that stands alone."""

import sys
from collections.abc import Mapping

from rankwise.clusters.base import Cluster, Layout, Request, Topology
from rankwise.clusters.local import Local
from rankwise.clusters.variables import master_port
from rankwise.environment import required_int
from rankwise.errors import ConfigurationError

_DEVICE = "ACCELERATE_TORCH_DEVICE"  # Ray Train sets it to each worker's device, with or without Accelerate
_BECAUSE = "this is a worker of Ray Train"


class Ray(Cluster):
    name = "ray"
    priority = 45  # Ray Train sets torchrun's variables too, and Ray itself may have been started by srun

    def detect(self, env: Mapping[str, str]) -> str | None:
        if not in_ray_worker():
            return None
        if is_train_worker(env):
            return _BECAUSE
        return None if "RANK" in env or "HOROVOD_RANK" in env else "this is a Ray task or actor"

    def keeps_to_cpu(self, env: Mapping[str, str]) -> bool:
        return env.get(_DEVICE) == "cpu"

    def layout(self, env: Mapping[str, str], request: Request) -> Layout:
        if not is_train_worker(env):
            return Local().layout(env, request)
        world_size = required_int(env, "WORLD_SIZE", because=_BECAUSE, minimum=1)
        local_size = required_int(env, "LOCAL_WORLD_SIZE", because=_BECAUSE, minimum=1)
        topology = Topology(
            rank=required_int(env, "RANK", because=_BECAUSE),
            world_size=world_size,
            local_rank=required_int(env, "LOCAL_RANK", because=_BECAUSE),
            local_size=local_size,
            node_rank=required_int(env, "NODE_RANK", because=_BECAUSE),
            num_nodes=1 if local_size == world_size else _count_nodes(world_size),
        )
        if request.devices not in (None, local_size) or request.num_nodes not in (None, topology.num_nodes):
            raise ConfigurationError(
                f"devices={request.devices or 'auto'} and num_nodes={request.num_nodes or 'auto'}, but Ray Train put "
                f"{local_size} of its {world_size} workers on this node, and uses {topology.num_nodes}. "
                "Drop both, and size the job with ScalingConfig(num_workers=...)."
            )
        address, port = env.get("MASTER_ADDR"), master_port(env)
        if not address or port is None:
            raise ConfigurationError(
                "Ray Train has not set MASTER_ADDR and MASTER_PORT. Leave TorchConfig's init_method at 'env'."
            )
        kind, _, index = env[_DEVICE].partition(":")
        device = int(index) if kind == "cuda" else None
        return Layout(topology=topology, external=True, address=address, port=port, store_is_served=True, device=device)


def in_ray_worker() -> bool:
    """Whether Ray started this very process. It runs no script of the user's then."""
    main = getattr(sys.modules["__main__"], "__file__", None) or ""
    return "ray" in sys.modules and main.endswith("default_worker.py")


def is_train_worker(env: Mapping[str, str]) -> bool:
    return in_ray_worker() and _DEVICE in env and "RANK" in env


def _count_nodes(world_size: int) -> int:
    """No variable says, and Ray packs workers unevenly. Each has one of the last bundles of their placement group."""
    import ray

    nodes = ray.util.placement_group_table(ray.util.get_current_placement_group())["bundles_to_node_id"]
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}  # Ray Train's node is an address
    return len({addresses[nodes[bundle]] for bundle in sorted(nodes)[-world_size:]})
