"""The DDP2 and DP strategies."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from rankwise.collectives import Collective, SerialCollective
from rankwise.collectives.rendezvous import Seat
from rankwise.collectives.torch_group import TorchCollective
from rankwise.data.fillers import metrics_untouched
from rankwise.errors import ConfigurationError
from rankwise.strategies.ddp import DDP
from rankwise.strategies.ddp2.rows import Split

T = TypeVar("T")

# By world, not on the strategy: they outlive a launch, and do not pickle.
_nodes: WeakKeyDictionary[Collective, Collective] = WeakKeyDictionary()


class DDP2(DDP):
    """DDP in which a loader's batch belongs to a node, whose ranks each compute some of its rows.

    ``training_step_end`` and its like, or ``gather_outputs`` in a plain loop, get the outputs for the node's whole
    batch with gradients flowing.

    Args:
        find_unused_parameters: On by default, unless ``static_graph``: a few rows may well miss a branch of the model.
        **options: ``DDP``'s other arguments.
    """

    needs = replace(DDP.needs, distributed_type="ddp2")
    _split: Split | None = None

    def __init__(self, *, find_unused_parameters: bool | None = None, **options: Any) -> None:
        if find_unused_parameters is None:
            find_unused_parameters = not options.get("static_graph")
        super().__init__(find_unused_parameters=find_unused_parameters, **options)

    def notes(self) -> dict[str, str]:
        return super().notes() | {"batches": "one a node, split over the node's devices"}

    def open_collective(self, seat: Seat) -> Collective:
        world = super().open_collective(seat)
        if 1 < self.topology.num_nodes < self.world_size and world not in _nodes:
            homes = world.gather_objects(self.node_rank)
            members = [[rank for rank, home in enumerate(homes) if home == node] for node in sorted(set(homes))]
            wait = timedelta(seconds=self.plan.options.timeout)
            group, _ = dist.new_subgroups_by_enumeration(members, timeout=wait)
            cpu_group, _ = dist.new_subgroups_by_enumeration(members, timeout=wait, backend="gloo")
            _nodes[world] = TorchCollective(self.device, group, cpu_group)
        self._split, self.batch_share = None, 1.0
        return world

    @property
    def _node(self) -> Collective:
        if self.topology.num_nodes == 1:
            return self.collective
        return _nodes.get(self.collective) or SerialCollective(self.device)

    @property
    def data_replica(self) -> tuple[int, int]:
        return self.node_rank, self.topology.num_nodes

    @property
    def is_filler(self) -> bool:
        return super().is_filler or self.batch_share == 0

    def take_share(self, batch: Any) -> Any:
        node = self._node
        ranks_a_node = self.world_size / self.topology.num_nodes
        if node.size == 1:
            self.batch_share = ranks_a_node
            return batch
        batch = node.broadcast(batch)  # datasets and collate functions may draw random numbers
        self._split = split = Split.of(batch, node.size)
        self.batch_share = split.counts[node.rank] / split.rows * ranks_a_node
        return split.share(batch, node.rank)

    def gather_outputs(self, outputs: T) -> T:
        node = self._node
        if node.size == 1:
            return outputs
        if self._split is None:
            raise ConfigurationError(
                "strategy.gather_outputs() joins the outputs for the latest batch, and none has been split. "
                "Take batches from strategy.shard(loader)."
            )
        return cast(T, self._split.join(outputs, node))

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if self.batch_share else metrics_untouched():
            return super().forward(function, *args, **kwargs)

    def finish_step(self, outputs: Any, step_end: Callable[[Any], Any] | None) -> Any:
        if step_end is None or self._split is None:
            return super().finish_step(outputs, step_end)
        outputs = self.gather_outputs(outputs)
        share, self.batch_share, self.gathered_rows = self.batch_share, 1.0, self._split.rows
        try:
            with metrics_untouched() if self._node.rank else nullcontext():  # the node's rows count once
                return step_end(outputs)
        finally:
            self.batch_share, self.gathered_rows = share, None

    def run_backward(self, loss: Tensor, differentiate: Callable[[Tensor], None]) -> None:
        # Right for a loss over this rank's rows, and for one over the node's: there the gather's backward sums the
        # ranks' gradients, and a node's shares add up to its weight in DDP's mean.
        super().run_backward(loss if self.batch_share == 1 else loss * self.batch_share, differentiate)


class DP(DDP2):
    """``DDP2`` on one node: the loader's batch is the global batch."""

    needs = replace(DDP2.needs, distributed_type="dp", several_nodes=False)
