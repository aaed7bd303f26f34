"""The variables that tell a process which rank it is, and that must not tell the programs which it starts."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Mapping, MutableMapping
from dataclasses import asdict, dataclass
from typing import Any

from rankwise.clusters.base import Layout, Topology

_MEMBERSHIP = "RANKWISE_MEMBERSHIP"
_ADDRESSING = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "TORCHELASTIC_")
_HOROVOD = tuple(f"HOROVOD_{scope}{name}" for scope in ("", "LOCAL_", "CROSS_") for name in ("RANK", "SIZE"))
# What each kind of launcher sets. A name that ends in "_" is a prefix.
_FAMILIES = (
    _TORCHRUN,
    ("SLURM_",),
    ("OMPI_COMM_", "PMI_", "PMIX_", "MPI_LOCAL_", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("JSM_NAMESPACE_",),
    (*_HOROVOD, "HOROVOD_GLOO_RENDEZVOUS_"),
)


@dataclass(frozen=True)
class Membership:
    """The job that this process already belongs to. A later plan in the process must fit that job."""

    cluster: str
    layout: Layout
    pending: bool = False
    """True in a rank that runs its leader's script again, until it reaches the launch that started it."""

    def variables(self, env: Mapping[str, str] = os.environ) -> dict[str, str]:
        """What to add to ``env``: ours, and the usual ones that engines, Lightning and users' code read.

        They hold for this process or, if ``pending``, for the child that is given them.
        """
        topology = self.layout.topology
        values = {
            "RANK": topology.rank,
            "WORLD_SIZE": topology.world_size,
            "LOCAL_RANK": topology.local_rank,
            "LOCAL_WORLD_SIZE": topology.local_size,
            "NODE_RANK": topology.node_rank,
            "MASTER_ADDR": self.layout.address,
            "MASTER_PORT": self.layout.port,
        }
        usual = {name: str(value) for name, value in values.items() if value is not None}
        outside = _before_joining(env)
        record = asdict(self) | {
            "process": os.getpid(),
            "sweep_job": None if self.layout.external else hydra_folder(),
            "exported": usual,
            "replaced": {name: outside[name] for name in usual if name in outside},
            "digests": [_digest({**env, **usual}, family) for family in _FAMILIES],
        }
        return {_MEMBERSHIP: json.dumps(record)} | usual

    @classmethod
    def read(cls, env: Mapping[str, str]) -> Membership | None:
        record = _record(env)
        if record is None or not _is_ours(record) or _is_over(record):
            return None
        layout = record["layout"]
        topology = Topology(**layout["topology"])
        return cls(record["cluster"], Layout(**layout | {"topology": topology}), record["pending"])


def own_environment(env: Mapping[str, str], *, starts_ranks: bool = False) -> Mapping[str, str]:
    """``env`` without what describes a job that this process is not in, or not yet, or no longer.

    ``starts_ranks`` says that the plan is for a spawn or fork, which a pending rank must plan as its leader did.
    """
    record = _record(env)
    if record is None:
        return env
    if not _is_ours(record):
        return _without_inherited(env, record)
    return _before_joining(env) if _is_over(record) or (record["pending"] and starts_ranks) else env


def forget_other_jobs(env: MutableMapping[str, str]) -> None:
    """Take the ranks of other jobs out of ``env`` itself, so that logging and engines do not follow them."""
    record, own = _record(env), dict(own_environment(env))
    if record is not None and _MEMBERSHIP not in own:
        for name in env.keys() - own.keys():
            del env[name]
        env.update(own)


def hydra_folder() -> str | None:
    """The output folder of the Hydra job that is running. Each job of a sweep gets ranks of its own."""
    module = sys.modules.get("hydra.core.hydra_config")
    if module is None or not module.HydraConfig.initialized():
        return None
    runtime = module.HydraConfig.get().runtime
    return str(runtime.output_dir) if "output_dir" in runtime else None


def _record(env: Mapping[str, str]) -> dict[str, Any] | None:
    return json.loads(env[_MEMBERSHIP]) if _MEMBERSHIP in env else None


def _is_ours(record: Mapping[str, Any]) -> bool:
    return bool(record["process"] == (os.getppid() if record["pending"] else os.getpid()))


def _is_over(record: Mapping[str, Any]) -> bool:
    return record["sweep_job"] is not None and hydra_folder() not in (None, record["sweep_job"])


def _before_joining(env: Mapping[str, str]) -> Mapping[str, str]:
    record = _record(env)
    if record is None:
        return env
    kept = {name: value for name, value in env.items() if name != _MEMBERSHIP and name not in record["exported"]}
    return {**kept, **record["replaced"]}


def _without_inherited(env: Mapping[str, str], record: Mapping[str, Any]) -> dict[str, str]:
    """A family that has changed was set again, by a launcher that the rank started, and stays."""
    stale = [family for family, was in zip(_FAMILIES, record["digests"], strict=True) if _digest(env, family) == was]
    dropped = {_MEMBERSHIP, *(name for family in stale for name in _members(env, family))}
    if _TORCHRUN in stale:
        dropped |= {name for name in _ADDRESSING if env.get(name) == record["exported"].get(name)}
    return {name: value for name, value in env.items() if name not in dropped}


def _members(env: Mapping[str, str], family: tuple[str, ...]) -> list[str]:
    prefixes = tuple(name for name in family if name.endswith("_"))
    return sorted(name for name in env if name in family or name.startswith(prefixes))


def _digest(env: Mapping[str, str], family: tuple[str, ...]) -> str:
    return hashlib.sha256(repr([(name, env[name]) for name in _members(env, family)]).encode()).hexdigest()[:16]
