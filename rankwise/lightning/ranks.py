"""Ranks, devices and collectives under Lightning's names."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import MethodType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from rankwise.collectives import Collective, SerialCollective
from rankwise.collectives.torch_group import TorchCollective
from rankwise.health.timings import Timings
from rankwise.lightning.checkpoints import CheckpointFiles
from rankwise.lightning.environment import ClusterView, require_unchanged
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.stock_types import Accelerator, CheckpointIO
from rankwise.lightning.translation.connection import Connection
from rankwise.plan import Plan
from rankwise.strategies import Strategy

T = TypeVar("T")


class RankBridge:
    """The part of ``trainer.strategy`` that knows no model."""

    checkpoints: CheckpointFiles
    counts_as: str
    """The name of Lightning's strategy of which this class is a virtual subclass."""

    def __init__(self, connection: Connection, namespace: Namespace) -> None:
        self.core = core = connection.core
        self.namespace = namespace
        # The objects that the user passed show where Lightning's own strategies show them.
        self.accelerator: Accelerator = connection.accelerator or namespace.accelerator(core.plan.accelerator)
        self._environment = ClusterView(core, namespace, connection.environment)
        self._register()
        if core.world_size > 1:
            namespace.share_rank(core.rank, joined=core.joined)
        stock = namespace.module("strategies").Strategy
        if type(core).building is Strategy.building and hasattr(stock, "model_sharded_context"):  # Fabric's has none
            # Lightning takes any other method than its own for sharding, and then warns in trainer.init_module().
            vars(self)["model_sharded_context"] = MethodType(stock.model_sharded_context, self)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._register()

    def _register(self) -> None:
        getattr(self.namespace.module("strategies"), self.counts_as).register(type(self))

    def __repr__(self) -> str:
        return f"<rankwise bridge to {self.core!r}>"

    @property
    def plan(self) -> Plan:
        return self.core.plan

    @property
    def mesh(self) -> DeviceMesh:
        return self.core.mesh

    @property
    def device_mesh(self) -> DeviceMesh:
        """``ModelParallelStrategy``'s name. Libraries test for the attribute, so other strategies lack it."""
        if not self.core.uses_mesh:
            raise AttributeError("device_mesh")
        return self.core.mesh

    @property
    def cluster_environment(self) -> ClusterView:
        return self._environment

    @cluster_environment.setter
    def cluster_environment(self, environment: object) -> None:
        require_unchanged(self.namespace, "cluster_environment", environment, self._environment, "plugins=")

    @property
    def checkpoint_io(self) -> Any:
        return self.checkpoints.io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self.checkpoints.use(io)

    @property
    def strategy_name(self) -> str:
        return self.plan.distributed_type

    @property
    def _ddp_kwargs(self) -> dict[str, Any]:
        """Private in ``DDPStrategy``, but libraries check ``broadcast_buffers`` and the like there."""
        options = dict(getattr(self.core, "wrapper_options", {}))
        if (find_unused := getattr(self.core, "find_unused_parameters", None)) is not None:
            options["find_unused_parameters"] = find_unused
        return options

    def _already_done(self) -> None:
        """Steps of Lightning's own set-up. The launch and ``setup`` do their work."""

    set_world_ranks = configure_ddp = setup_precision_plugin = _already_done

    @classmethod
    def register_strategies(cls, strategy_registry: object) -> None:
        """Ours have their names in rankwise's registry."""

    def determine_ddp_device_ids(self) -> list[int] | None:
        return None if self.root_device.type == "cpu" else [self.root_device.index]

    @property
    def is_filler(self) -> bool:
        """True while the current evaluation batch only keeps this rank in step."""
        return self.core.is_filler

    @property
    def root_device(self) -> torch.device:
        return self.core.device

    @property
    def parallel_devices(self) -> list[torch.device]:
        return [self.plan.parts.accelerator.device(index) for index in self.plan.devices]

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device]) -> None:
        require_unchanged(self.namespace, "parallel_devices", devices, self.parallel_devices, "devices=")

    @property
    def global_rank(self) -> int:
        return self.core.rank

    @property
    def local_rank(self) -> int:
        return self.core.local_rank

    @property
    def node_rank(self) -> int:
        return self.core.node_rank

    @property
    def world_size(self) -> int:
        return self.core.world_size

    @property
    def num_nodes(self) -> int:
        return self.plan.num_nodes

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        require_unchanged(self.namespace, "num_nodes", count, self.num_nodes, "num_nodes=")

    @property
    def num_processes(self) -> int:
        return len(self.plan.devices)

    @property
    def is_global_zero(self) -> bool:
        return self.core.is_rank_zero

    @property
    def is_distributed(self) -> bool:
        return self.core.needs.several_devices

    @property
    def process_group_backend(self) -> str:
        return self.plan.options.process_group_backend or self.plan.parts.accelerator.backend

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        index, count = self.core.data_replica
        return {"num_replicas": count, "rank": index}

    def whole_weights(self, module: nn.Module | None = None, *, on_cpu: bool = False) -> AbstractContextManager[None]:
        """Inside, the parameters of the model, or of ``module``, are ordinary whole tensors. Enter it on every rank."""
        return self.core.whole_weights(module, on_cpu=on_cpu)

    def timings(self) -> Timings:
        """Where the time of the latest fit has gone. Never communicates."""
        return self.core.timings()

    def barrier(self, name: str | None = None) -> None:
        self.core.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self.core.broadcast(obj, src)

    def reduce(self, tensor: object, group: object = None, reduce_op: Any = "mean") -> Any:
        collective = self.collective_for(group)
        if not isinstance(tensor, Tensor) or collective.size == 1:
            return tensor
        reduced = collective.reduce(tensor, "sum" if reduce_op is None else reduce_op)
        if reduced.dtype is not tensor.dtype:  # a mean of integers, which Lightning would round down
            return reduced
        tensor.detach().copy_(reduced)  # Lightning reduces in place, and callers rely on it
        return tensor

    def all_gather(self, tensor: Tensor, group: object = None, sync_grads: bool = False) -> Any:
        if not (self.core.needs.several_devices and self.core.joined):
            return tensor  # as Lightning's strategies do on one device, and outside the ranks
        return self.collective_for(group).all_gather(tensor, sync_grads=sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return bool(self.core.reduce(int(decision), "min" if all else "max"))

    def collective_for(self, group: Any) -> Collective:
        if group is None or group is dist.group.WORLD or group == "world":
            return self.core.collective
        if group == dist.GroupMember.NON_GROUP_MEMBER:  # what new_group() returns on the ranks that it leaves out
            return SerialCollective(self.root_device)
        return TorchCollective(self.root_device, group)
