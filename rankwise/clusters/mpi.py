"""mpirun and mpiexec. Only their variables are used: the ranks talk through the strategy's own back end."""

import socket
import struct
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from rankwise.clusters import slurm
from rankwise.clusters.base import LOOPBACK, Cluster, Layout, Request, Topology
from rankwise.clusters.hostlist import expand_hosts
from rankwise.clusters.variables import derived_port, master_port, require_below, require_flags_match, require_within
from rankwise.environment import optional_int, required_int
from rankwise.errors import ConfigurationError

_JOB_NAMES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_JOBID", "PALS_APID", "SLURM_JOB_ID", "SLURM_STEP_ID")


@dataclass(frozen=True)
class _Dialect:
    """The names of one launcher's variables and options."""

    rank: str
    size: str
    local_rank: str
    local_size: str
    per_node: str = "-ppn"
    export: str = "-genv MASTER_ADDR HOST"


_OPEN_MPI = _Dialect(
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    per_node="--npernode",
    export="-x MASTER_ADDR=HOST",
)
_HYDRA = _Dialect("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_PMI = _Dialect("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")


class MPI(Cluster):
    name = "mpi"
    priority = 30

    def detect(self, env: Mapping[str, str]) -> str | None:
        dialect = _dialect(env)
        return None if dialect is None else f"{dialect.rank} is set"

    def layout(self, env: Mapping[str, str], request: Request) -> Layout:
        names = _dialect(env) or _OPEN_MPI
        topology = _processes(env, names, request)
        starts_ranks = topology.world_size == topology.num_nodes and (request.devices or 1) > 1
        if starts_ranks:
            topology = Topology.first_of_node(
                topology.node_rank, num_nodes=topology.num_nodes, devices=request.devices or 1
            )
        require_flags_match(request, topology, launcher="mpirun", per_node=names.per_node, nodes="a host list of")
        external = not starts_ranks and topology.world_size > 1
        identity = _identity(env, topology)
        return Layout(
            topology=topology,
            external=external,
            address=env.get("MASTER_ADDR") or _address(env, names, topology),
            port=master_port(env)
            or (derived_port(zlib.crc32(identity.encode())) if external or topology.num_nodes > 1 else None),
            identity=identity,
            **slurm.job_fields(env),
        )


def _dialect(env: Mapping[str, str]) -> _Dialect | None:
    if env.get(_OPEN_MPI.rank):
        return _OPEN_MPI
    if not env.get("PMI_RANK"):
        return None
    if env.get(_HYDRA.local_rank):
        return _HYDRA
    if env.get("SLURM_STEP_ID"):  # srun sets PMI's variables itself, and its own say more
        return None
    return _PMI if env.get(_PMI.local_rank) else _HYDRA


def process_place(env: Mapping[str, str]) -> tuple[int, int, int, int] | None:
    """The rank, size, local rank and local size that mpirun gave this process, if it started it."""
    names = _dialect(env)
    return None if names is None else _place(env, names)


def _place(env: Mapping[str, str], names: _Dialect) -> tuple[int, int, int, int]:
    because = "mpirun started this process"
    rank, local_rank = (required_int(env, name, because=because) for name in (names.rank, names.local_rank))
    size, local_size = (required_int(env, name, because=because, minimum=1) for name in (names.size, names.local_size))
    require_below(names.rank, rank, names.size, size)
    require_below(names.local_rank, local_rank, names.local_size, local_size)
    require_within(names.local_size, local_size, names.size, size)
    return rank, size, local_rank, local_size


def _processes(env: Mapping[str, str], names: _Dialect, request: Request) -> Topology:
    rank, size, local_rank, local_size = _place(env, names)
    # No launcher numbers the nodes. That follows only from equal blocks of ranks, or else from the user.
    node, offset = divmod(rank - local_rank, local_size)
    nodes, leftover = divmod(size, local_size)
    if request.num_nodes and (given := optional_int(env, "NODE_RANK")) is not None:
        require_below("NODE_RANK", given, "num_nodes", request.num_nodes)
        node, nodes = given, request.num_nodes
    elif offset or leftover or node < 0:
        raise ConfigurationError(
            f"{names.rank}={rank} of {names.size}={size} is {names.local_rank}={local_rank} of "
            f"{names.local_size}={local_size}, so the nodes do not hold equal blocks of consecutive ranks. "
            f"Launch with {names.per_node} N, or set NODE_RANK on each node and pass num_nodes=."
        )
    return Topology(
        rank=rank, world_size=size, local_rank=local_rank, local_size=local_size, node_rank=node, num_nodes=nodes
    )


def _address(env: Mapping[str, str], names: _Dialect, topology: Topology) -> str:
    if topology.num_nodes == 1:
        return LOOPBACK
    if env.get("SLURM_JOB_NODELIST"):
        hosts = expand_hosts("SLURM_JOB_NODELIST", env["SLURM_JOB_NODELIST"])
        if len(hosts) == topology.num_nodes:
            return hosts[0]
    raise ConfigurationError(
        f"mpirun started processes on {topology.num_nodes} nodes, but MASTER_ADDR is not set. "
        f"Name rank 0's host, as in `mpirun {names.export}`."
    )


def _identity(env: Mapping[str, str], topology: Topology) -> str:
    # mpirun's own node is outside the srun step that reaches the others, so only one node can rely on the step.
    names = _JOB_NAMES if topology.num_nodes == 1 else _JOB_NAMES[:-1]
    job = [env.get(name, "") for name in names] + [str(_local_launcher(env) if topology.num_nodes == 1 else 0)]
    return " ".join(job)


def _local_launcher(env: Mapping[str, str]) -> int:
    """MPICH puts no job name in the environment, but one process holds the far end of each rank's PMI socket."""
    descriptor = optional_int(env, "PMI_FD")
    if descriptor is not None and sys.platform == "linux":
        with suppress(OSError), socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as link:
            return int(struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
    return 0
