"""What a rank knows: where it is, what was asked for, and whom it can talk to."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from rankwise.clusters.base import Layout, Topology
from rankwise.collectives import Collective, SerialCollective
from rankwise.collectives.control import Control
from rankwise.collectives.torch_group import TorchCollective, subgroup
from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError
from rankwise.options import Options
from rankwise.rank_zero import rank_zero_warn

T = TypeVar("T")

DATA_PARALLEL, TENSOR_PARALLEL = "data_parallel", "tensor_parallel"  # as in Lightning's mesh


@dataclass(frozen=True, kw_only=True, eq=False)
class RankContext:
    """Before a launch, and in a copy, every group holds this rank alone."""

    layout: Layout
    device: torch.device
    options: Options
    world: Collective
    data_parallel: Collective
    """Ranks that read different rows: those that have this rank's place in their own replica."""
    replica: Collective
    """Ranks that read the same rows, and split the model or the batch."""
    control: Control
    data_replica: tuple[int, int]
    """Which part of each loader this rank reads, and how many parts there are."""
    replicas: tuple[tuple[int, ...], ...] = ()
    """The ranks of each replica. Empty before a launch."""
    repeats_rows: bool = False
    """This rank computes on the very rows that its replica's first rank does, so its results must not count again."""
    warned: set[str] = field(default_factory=set)

    @classmethod
    def alone(cls, layout: Layout, device: torch.device, options: Options) -> RankContext:
        serial, topology = SerialCollective(device), layout.topology
        return cls(
            layout=layout,
            device=device,
            options=options,
            world=serial,
            data_parallel=serial,
            replica=serial,
            control=Control(serial),
            data_replica=(topology.rank, topology.world_size),
        )

    def joined(self, data_replica: tuple[int, int], *, splits_batch: bool) -> RankContext:
        """Collective: with the groups inside ``world``. ``splits_batch`` says that a replica divides each batch."""
        world = self.world
        data_parallel, replica = world, self.replica
        replicas: dict[int, tuple[int, ...]] = {rank: (rank,) for rank in range(world.size)}
        if data_replica[1] < world.size:
            parts = world.gather_objects(data_replica[0])
            replicas, places = {}, []
            for rank, part in enumerate(parts):
                replicas[part] = (*replicas.get(part, ()), rank)
                places.append(len(replicas[part]) - 1)
            replica, data_parallel = (subgroup(world, colours, self.options.timeout) for colours in (parts, places))
        return replace(
            self,
            data_replica=data_replica,
            data_parallel=data_parallel,
            replica=replica,
            replicas=tuple(replicas.values()),
            control=Control(world),
            repeats_rows=replica.rank > 0 and not splits_batch,
        )

    def __getstate__(self) -> dict[str, Any]:  # connections do not travel
        alone = self.alone(self.layout, self.device, self.options)
        return vars(alone) | {"data_replica": self.data_replica, "warned": self.warned}

    @property
    def topology(self) -> Topology:
        return self.layout.topology

    @property
    def rank(self) -> int:
        return self.layout.topology.rank

    @property
    def world_size(self) -> int:
        return self.layout.topology.world_size

    @property
    def replica_ranks(self) -> tuple[int, ...]:
        return next(ranks for ranks in self.replicas if self.world.rank in ranks)

    @property
    def data_parallel_ranks(self) -> tuple[int, ...]:
        return tuple(ranks[self.replica.rank] for ranks in self.replicas)

    @cached_property
    def mesh(self) -> DeviceMesh:
        """``data_parallel`` by ``replica``, on their process groups. The first use is collective."""
        if not (isinstance(self.world, TorchCollective) and self.world.is_open):
            raise ConfigurationError(
                "strategy.mesh exists only in the ranks of a strategy that runs on torch.distributed. Use it inside "
                "launch(), or from the setup and configure_model hooks on."
            )
        if len(sizes := {len(ranks) for ranks in self.replicas}) > 1:
            raise ConfigurationError(f"strategy.mesh needs replicas of one size, and these have {sorted(sizes)} ranks.")
        with operation("opening strategy.mesh", sealed=True):
            self.world.barrier()  # so that a use on one rank alone is named
            groups = [
                each.group if isinstance(each, TorchCollective) and each.group else _own_group(dist.group.WORLD)
                for each in (self.data_parallel, self.replica)
            ]
        with torch.device("cpu"):  # it may be asked for where a model is being built on the meta device
            return DeviceMesh.from_group(
                groups, self.device.type, torch.tensor(self.replicas), mesh_dim_names=(DATA_PARALLEL, TENSOR_PARALLEL)
            )

    def gather_parts(self, value: T) -> list[T]:
        """Collective: on every rank, one value for each part of the data, from the first rank that reads it."""
        return self.replica.broadcast(self.data_parallel.gather_objects(value))

    def warn_once(self, message: str, *, key: str | None = None) -> None:
        if (key or message) not in self.warned:
            self.warned.add(key or message)
            rank_zero_warn(message, stacklevel=2)


@lru_cache(maxsize=1)
def _own_group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    """Collective: a group of this rank alone. Cached, because nothing closes it."""
    group: dist.ProcessGroup = world if world.size() == 1 else dist.new_subgroups(1)[0]
    return group
