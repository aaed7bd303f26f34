"""horovodrun, and Horovod's runners on Spark and Ray, which set the same variables.

A Horovod that was built with MPI has mpirun start the ranks instead, and they get only MPI's variables.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec

from rankwise.clusters.base import LOOPBACK, Cluster, Layout, Request, Topology
from rankwise.clusters.mpi import process_place
from rankwise.clusters.slurm import job_fields
from rankwise.clusters.variables import master_port, require_below, require_flags_match
from rankwise.environment import optional_int, required_int
from rankwise.errors import ConfigurationError

_BECAUSE = "HOROVOD_RANK says that Horovod started this process"
_PORTS = range(20_000, 30_000)  # below those that Linux hands out by itself
# horovodrun leaves no mark of its own under Open MPI, but always passes it these options.
_OPEN_MPI_OPTIONS = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "^openib", "OMPI_MCA_orte_tag_output": "1"}


class Horovodrun(Cluster):
    name = "horovodrun"
    priority = 35
    auto_strategy = "horovod"

    def detect(self, env: Mapping[str, str]) -> str | None:
        if env.get("HOROVOD_RANK"):
            return "HOROVOD_RANK is set"
        if _OPEN_MPI_OPTIONS.items() <= env.items() and env.get("OMPI_COMM_WORLD_RANK") and find_spec("horovod"):
            return "mpirun was given horovodrun's options"
        return None

    def layout(self, env: Mapping[str, str], request: Request) -> Layout:
        if env.get("HOROVOD_ELASTIC") == "1":
            raise ConfigurationError(
                "HOROVOD_ELASTIC=1, but rankwise cannot follow ranks that come and go within a run. "
                "Start horovodrun with -np and -H, without --host-discovery-script, --min-np or --max-np."
            )
        if not env.get("HOROVOD_RANK"):
            env = {**env, **_from_mpi(env)}
        topology = _topology(env)
        # Where nodes have unequal numbers of ranks, only their first ranks know how many nodes there are.
        asked = request if topology.local_rank == 0 else replace(request, num_nodes=None)
        require_flags_match(asked, topology, launcher="horovodrun", per_node="slots", nodes="hosts")
        # The Horovod strategy asks rank zero for its address and a free port. These serve the other strategies.
        driver = env.get("HOROVOD_GLOO_RENDEZVOUS_ADDR") or LOOPBACK
        driver_port = optional_int(env, "HOROVOD_GLOO_RENDEZVOUS_PORT", maximum=65535) or 0
        return Layout(
            topology=topology,
            external=True,
            address=LOOPBACK if topology.num_nodes == 1 else env.get("MASTER_ADDR") or driver,
            port=master_port(env) or _PORTS[(driver_port + 1) % len(_PORTS)],
            **job_fields(env),
        )


def _from_mpi(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that horovodrun would have set without MPI."""
    if (place := process_place(env)) is None:
        return {}
    rank, size, local_rank, local_size = place
    # Exact where the nodes have equal numbers of ranks. The Horovod strategy asks the ranks themselves.
    nodes = optional_int(env, "OMPI_MCA_orte_num_nodes", minimum=1) or math.ceil(size / local_size)
    node = min(math.ceil((rank - local_rank) / local_size), nodes - 1)
    names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")
    found = {f"HOROVOD_{name}": str(value) for name, value in zip(names, (*place, node, nodes), strict=True)}
    if driver := re.search(r"tcp://([^,:]+)[^:]*:(\d+)", env.get("OMPI_MCA_orte_hnp_uri", "")):
        found |= {"HOROVOD_GLOO_RENDEZVOUS_ADDR": driver[1], "HOROVOD_GLOO_RENDEZVOUS_PORT": driver[2]}
    return found


def _topology(env: Mapping[str, str]) -> Topology:
    rank, size = _place(env, "HOROVOD")
    local_rank, local_size = _place(env, "HOROVOD_LOCAL")
    cross_rank, cross_size = _place(env, "HOROVOD_CROSS") if env.get("HOROVOD_CROSS_RANK") else (0, 1)
    for name, value in (("HOROVOD_LOCAL_SIZE", local_size), ("HOROVOD_CROSS_SIZE", cross_size)):
        if value > size:
            raise ConfigurationError(f"{name}={value} is above HOROVOD_SIZE={size}. Correct one of them.")
    return Topology(
        rank=rank,
        world_size=size,
        local_rank=local_rank,
        local_size=local_size,
        node_rank=cross_rank,
        num_nodes=max(cross_size, 1 if local_size == size else 2),
    )


def _place(env: Mapping[str, str], prefix: str) -> tuple[int, int]:
    rank = required_int(env, f"{prefix}_RANK", because=_BECAUSE)
    size = required_int(env, f"{prefix}_SIZE", because=_BECAUSE, minimum=1)
    require_below(f"{prefix}_RANK", rank, f"{prefix}_SIZE", size)
    return rank, size
