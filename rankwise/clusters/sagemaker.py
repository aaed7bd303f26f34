"""A SageMaker training job, which runs the script once on each of its hosts."""

import json
from collections.abc import Mapping
from importlib import import_module

from rankwise.clusters.base import LOOPBACK, Cluster, Layout, Request, Topology
from rankwise.clusters.variables import master_port
from rankwise.environment import required_text
from rankwise.errors import ConfigurationError

_PORT = 7777  # SageMaker's own launchers use it. A job has its hosts to itself.
_SMDDP = "smdistributed.dataparallel.torch.torch_smddp"


class SageMaker(Cluster):
    name = "sagemaker"
    priority = 10  # the job may start torchrun or mpirun, which are then nearer

    def detect(self, env: Mapping[str, str]) -> str | None:
        return "SM_HOSTS and SM_CURRENT_HOST are set" if env.get("SM_HOSTS") and env.get("SM_CURRENT_HOST") else None

    def layout(self, env: Mapping[str, str], request: Request) -> Layout:
        # In a job of several instance groups, the other groups have other hardware and other work.
        variable = "SM_CURRENT_INSTANCE_GROUP_HOSTS" if env.get("SM_IS_HETERO") == "true" else "SM_HOSTS"
        hosts, host = _hosts(env, variable), required_text(env, "SM_CURRENT_HOST", because="this is a SageMaker job")
        if host.strip() not in hosts:
            raise ConfigurationError(f"SM_CURRENT_HOST={host!r} is not among {variable}={hosts}. Correct one of them.")
        if request.num_nodes not in (None, len(hosts)):
            raise ConfigurationError(
                f"num_nodes={request.num_nodes}, but this SageMaker job has {len(hosts)} ({variable}={hosts}). "
                f"Drop num_nodes= to follow SageMaker, or ask for instance_count={request.num_nodes}."
            )
        devices = request.devices or request.available
        topology = Topology.first_of_node(hosts.index(host.strip()), num_nodes=len(hosts), devices=devices)
        if len(hosts) == 1:
            return Layout(topology=topology, address=LOOPBACK, port=master_port(env))
        return Layout(topology=topology, address=env.get("MASTER_ADDR") or hosts[0], port=master_port(env) or _PORT)


def _hosts(env: Mapping[str, str], variable: str) -> list[str]:
    """In SageMaker's order, whose first host is the one that its own tools take for the leader."""
    text = required_text(env, variable, because="this is a SageMaker job")
    try:
        hosts = json.loads(text)
    except ValueError:
        hosts = None
    if not (isinstance(hosts, list) and all(isinstance(host, str) for host in hosts) and len(set(hosts)) == len(hosts)):
        raise ConfigurationError(
            f'{variable}={text!r} is not a JSON list of distinct host names, as in ["algo-1","algo-2"]. '
            "Correct it, or pass cluster='local'."
        )
    return hosts


def import_smddp() -> None:
    """The import registers the back end with torch.distributed."""
    try:
        import_module(_SMDDP)
    except ImportError as error:
        raise ConfigurationError(
            f"process_group_backend='smddp' needs SageMaker's data parallel library, and importing {_SMDDP} failed: "
            f"{error}. Use a SageMaker PyTorch container that has it, or drop the option."
        ) from error
