"""torchrun, and launchers that set the same variables."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath

from rankwise.clusters.base import Cluster, Layout, Request, Topology
from rankwise.clusters.slurm import job_fields
from rankwise.clusters.variables import master_port, require_below, require_flags_match, require_within
from rankwise.environment import optional_int, required_int
from rankwise.errors import ConfigurationError


class TorchElastic(Cluster):
    name = "torchelastic"
    priority = 40

    def detect(self, env: Mapping[str, str]) -> str | None:
        if "TORCHELASTIC_RUN_ID" in env:
            return "TORCHELASTIC_RUN_ID is set"
        if all(env.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")):
            return "RANK, LOCAL_RANK and WORLD_SIZE are set"
        return None

    def layout(self, env: Mapping[str, str], request: Request) -> Layout:
        because = "a launcher like torchrun started this process"
        world_size = required_int(env, "WORLD_SIZE", because=because, minimum=1)
        rank = required_int(env, "RANK", because=because)
        local_rank = required_int(env, "LOCAL_RANK", because=because)
        local_size = (
            optional_int(env, "LOCAL_WORLD_SIZE", minimum=1)
            or request.devices
            or max(1, world_size // (request.num_nodes or 1))
        )
        require_below("RANK", rank, "WORLD_SIZE", world_size)
        require_below("LOCAL_RANK", local_rank, "LOCAL_WORLD_SIZE", local_size)
        require_within("LOCAL_WORLD_SIZE", local_size, "WORLD_SIZE", world_size)
        node_rank = optional_int(env, "GROUP_RANK")
        num_nodes = optional_int(env, "GROUP_WORLD_SIZE", minimum=1) or -(-world_size // local_size)
        require_below("GROUP_RANK", node_rank or 0, "GROUP_WORLD_SIZE", num_nodes)
        topology = Topology(
            rank=rank,
            world_size=world_size,
            local_rank=local_rank,
            local_size=local_size,
            node_rank=rank // local_size if node_rank is None else node_rank,
            num_nodes=num_nodes,
        )
        attempt = optional_int(env, "TORCHELASTIC_RESTART_COUNT") or 0
        if attempt and num_nodes < (request.num_nodes or 0):  # --nnodes=MIN:MAX goes on with the nodes that are left
            request = replace(request, num_nodes=None)
        require_flags_match(request, topology, launcher="torchrun", per_node="--nproc-per-node", nodes="--nnodes")
        address, port = env.get("MASTER_ADDR"), master_port(env)
        if not address or port is None:
            raise ConfigurationError(
                f"MASTER_ADDR={address!r} and MASTER_PORT={port!r}, but {because}. Set both to rank zero's address."
            )
        return Layout(
            topology=topology,
            external=True,
            address=address,
            port=port,
            store_is_served=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            attempt=attempt,
            agent=_agent(env),
            **job_fields(env),
        )


def _agent(env: Mapping[str, str]) -> str | None:
    """Run ids default to "none" and people reuse theirs, but each torchrun makes a log folder of a random name."""
    error_file = PurePath(env.get("TORCHELASTIC_ERROR_FILE", ""))  # FOLDER/attempt_N/LOCAL_RANK/error.json
    attempt_folder = error_file.parent.parent
    return attempt_folder.parent.name if attempt_folder.name.startswith("attempt_") else None
