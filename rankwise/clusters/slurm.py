"""SLURM: the tasks of an srun step, or a script or shell inside an allocation."""

import os
from collections.abc import Mapping
from typing import Any

from rankwise.clusters.base import LOOPBACK, Cluster, Layout, Request, Topology
from rankwise.clusters.hostlist import expand_counts, expand_hosts
from rankwise.clusters.variables import derived_port, master_port, require_below
from rankwise.environment import optional_int, required_int, required_text
from rankwise.errors import ConfigurationError, OutsideJobError

_MAX_ID = 2**32 - 1
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch, extern and interactive steps, which srun did not start for us
_IN_STEP = "srun started this process"
_TASKS = "SLURM_STEP_TASKS_PER_NODE"


class SLURM(Cluster):
    name = "slurm"
    priority = 20

    def detect(self, env: Mapping[str, str]) -> str | None:
        return "SLURM_JOB_ID is set" if env.get("SLURM_JOB_ID") else None

    def layout(self, env: Mapping[str, str], request: Request) -> Layout:
        required_text(env, "SLURM_JOB_ID", because="cluster='slurm' was asked for")
        return _step(env, request) if in_step(env) else _allocation(env, request)


def in_step(env: Mapping[str, str]) -> bool:
    """Whether srun started this program as a task. Batch scripts have SLURM_PROCID too, and job names mislead."""
    step = optional_int(env, "SLURM_STEP_ID", maximum=_MAX_ID)
    return step is not None and step < _FIRST_SPECIAL_STEP and not _in_terminal_shell(env)


def requeue_id(env: Mapping[str, str]) -> str | None:
    """The job as scontrol knows it. An array's last task has the id of the whole array, so tasks are spelled out."""
    job = optional_int(env, "SLURM_JOB_ID", maximum=_MAX_ID)
    array = optional_int(env, "SLURM_ARRAY_JOB_ID", maximum=_MAX_ID)
    if job is None or array is None:
        return None if job is None else str(job)
    return f"{array}_{required_int(env, 'SLURM_ARRAY_TASK_ID', because=f'SLURM_ARRAY_JOB_ID={array}')}"


def job_fields(env: Mapping[str, str]) -> dict[str, Any]:
    """The fields of a ``Layout`` that let a requeued job resume, for any launcher that runs inside SLURM."""
    job = requeue_id(env)
    if job is None:
        return {}
    return {
        "job_id": f"{env.get('SLURM_CLUSTER_NAME') or 'slurm'}-{job}",
        "requeues": optional_int(env, "SLURM_RESTART_COUNT") or 0,
    }


def _in_terminal_shell(env: Mapping[str, str]) -> bool:
    if not env.get("SLURM_PTY_PORT") or optional_int(env, "SLURM_PROCID"):
        return False
    # Steps that are started from such a shell inherit SLURM_PTY_PORT. Their tasks have no terminal.
    task = optional_int(env, "SLURM_TASK_PID")
    try:
        return task != os.getpid() and os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except OSError:
        return True


def _allocation(env: Mapping[str, str], request: Request) -> Layout:
    nodes = optional_int(env, "SLURM_JOB_NUM_NODES", minimum=1) or 1
    refusal = ConfigurationError if request.num_nodes in (None, 1) else OutsideJobError
    if nodes > 1:
        raise refusal(
            f"This job has {nodes} nodes (SLURM_JOB_NUM_NODES={nodes}), but srun did not start this process, so it "
            "runs on 1 alone. Put srun before the command, as in `srun python train.py`. To use one node only, "
            "start it with `srun --nodes=1`."
        )
    if request.num_nodes not in (None, 1):
        raise refusal(
            f"num_nodes={request.num_nodes}, but this job has 1 node (SLURM_JOB_NUM_NODES=1). "
            f"Drop num_nodes=, or submit with --nodes={request.num_nodes} and put srun before the command."
        )
    return Layout(
        topology=Topology.first_of_node(0, num_nodes=1, devices=request.devices or request.available),
        address=env.get("MASTER_ADDR") or LOOPBACK,
        port=master_port(env),
        **job_fields(env),
    )


def _step(env: Mapping[str, str], request: Request) -> Layout:
    # Only the STEP variables: a small step inside a large job keeps the job's values in the others.
    hosts = expand_hosts("SLURM_STEP_NODELIST", required_text(env, "SLURM_STEP_NODELIST", because=_IN_STEP))
    counts = expand_counts(_TASKS, required_text(env, _TASKS, because=_IN_STEP))
    topology = _tasks(env, hosts, counts)
    _check_flags(env, request, counts)
    # A node's only task owns all the devices that it sees, and starts a rank for each.
    devices = (request.devices or request.available) if max(counts) == 1 else 1
    if devices > 1:
        topology = Topology.first_of_node(topology.node_rank, num_nodes=len(hosts), devices=devices)
    external = devices == 1 and topology.world_size > 1
    if topology.rank == 0 and topology.node_rank != 0 and not env.get("MASTER_ADDR"):
        raise ConfigurationError(
            f"SLURM_PROCID=0 runs on {hosts[topology.node_rank]}, but the other ranks look for it on the step's first "
            f"node, {hosts[0]}. Set MASTER_ADDR={hosts[topology.node_rank]}."
        )
    return Layout(
        topology=topology,
        external=external,
        address=env.get("MASTER_ADDR") or (hosts[0] if len(hosts) > 1 else LOOPBACK),
        port=master_port(env) or (_port(env) if external or len(hosts) > 1 else None),
        identity=f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}" if external or len(hosts) > 1 else "",
        devices_are_bound=external and _gpus_are_bound(env, topology.local_size),
        devices_overlap=external and "closest" in _binding(env),
        cores=optional_int(env, "SLURM_CPUS_PER_TASK", minimum=1) if external else None,
        **job_fields(env),
    )


def _tasks(env: Mapping[str, str], hosts: list[str], counts: list[int]) -> Topology:
    tasks, nodes, rank, node, local_rank = (
        required_int(env, f"SLURM_{name}", because=_IN_STEP)
        for name in ("STEP_NUM_TASKS", "STEP_NUM_NODES", "PROCID", "NODEID", "LOCALID")
    )
    for name, stated, source, found in (
        ("SLURM_STEP_NUM_NODES", nodes, "SLURM_STEP_NODELIST", len(hosts)),
        ("SLURM_STEP_NUM_NODES", nodes, _TASKS, len(counts)),
        ("SLURM_STEP_NUM_TASKS", tasks, _TASKS, sum(counts)),
    ):
        if stated != found:
            raise ConfigurationError(
                f"{name}={stated} contradicts {source}={env[source]}, which makes it {found}. "
                "Leave these variables as srun sets them."
            )
    require_below("SLURM_PROCID", rank, "SLURM_STEP_NUM_TASKS", tasks)
    require_below("SLURM_NODEID", node, "SLURM_STEP_NUM_NODES", nodes)
    require_below("SLURM_LOCALID", local_rank, f"this node's part of {_TASKS}", counts[node])
    return Topology(
        rank=rank, world_size=tasks, local_rank=local_rank, local_size=counts[node], node_rank=node, num_nodes=nodes
    )


def _check_flags(env: Mapping[str, str], request: Request, counts: list[int]) -> None:
    if request.num_nodes not in (None, len(counts)):
        raise ConfigurationError(
            f"num_nodes={request.num_nodes}, but srun started tasks on {len(counts)} "
            f"(SLURM_STEP_NUM_NODES={len(counts)}). Drop num_nodes= to follow SLURM, or submit with "
            f"--nodes={request.num_nodes}."
        )
    # Every node's count, so that no node goes on to wait for one that has refused.
    if request.devices is not None and set(counts) not in ({1}, {request.devices}):
        started = str(counts[0]) if len(set(counts)) == 1 else f"{min(counts)} to {max(counts)}"
        raise ConfigurationError(
            f"devices={request.devices}, but srun started {started} tasks a node ({_TASKS}={env[_TASKS]}). "
            f"Drop devices= to follow SLURM, or submit with --ntasks-per-node={request.devices}."
        )


def _port(env: Mapping[str, str]) -> int:
    # Array tasks have job ids of their own. The stride keeps a job's steps clear of the next jobs'.
    job, step = (optional_int(env, name, maximum=_MAX_ID) or 0 for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return derived_port(job * 1009 + step)


def _binding(env: Mapping[str, str]) -> str:
    return f"{env.get('SLURM_GPU_BIND', '')} {env.get('SLURM_TRES_BIND', '')}"


def _gpus_are_bound(env: Mapping[str, str], tasks: int) -> bool:
    binding = _binding(env)
    if "none" in binding:
        return False
    if env.get("SLURM_GPUS_PER_TASK") or "gpu" in env.get("SLURM_TRES_PER_TASK", "") or binding.strip():
        return True
    # The node has a GPU for each task, so a task that sees fewer was given its own, perhaps by a wrapper script.
    return (optional_int(env, "SLURM_GPUS_ON_NODE") or 0) >= tasks
