"""The DDP2 and DP strategies."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar, cast

from torch import Tensor

from rankwise.collectives import Collective
from rankwise.collectives.rendezvous import Rendezvous
from rankwise.data.fillers import metrics_untouched
from rankwise.errors import ConfigurationError
from rankwise.strategies.ddp import DDP
from rankwise.strategies.ddp2.rows import Split, is_gather
from rankwise.strategies.graph import nodes_behind

T = TypeVar("T")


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
    _has_gathered = False

    def __init__(self, *, find_unused_parameters: bool | None = None, **options: Any) -> None:
        if find_unused_parameters is None:
            find_unused_parameters = not options.get("static_graph")
        super().__init__(find_unused_parameters=find_unused_parameters, **options)

    def open_collective(self, seat: Rendezvous) -> Collective:
        self._split = None
        return super().open_collective(seat)

    def notes(self) -> dict[str, str]:
        return super().notes() | {"batches": "one a node, split over the node's devices"}

    @property
    def data_replica(self) -> tuple[int, int]:
        return self.node_rank, self.topology.num_nodes

    def take_share(self, batch: object) -> Any:
        node = self.context.replica
        ranks_a_node = self.world_size / self.topology.num_nodes
        if node.size == 1:
            self.feed.batch_share = ranks_a_node
            return batch
        batch = node.broadcast(batch)  # datasets and collate functions may draw random numbers
        self._has_gathered = False
        self._split = split = Split.of(batch, node.size)
        self.feed.batch_share = split.counts[node.rank] / split.rows * ranks_a_node
        return split.share(batch, node.rank)

    def gather_outputs(self, outputs: T) -> T:
        node = self.context.replica
        if node.size == 1:
            return outputs
        if self._split is None:
            raise ConfigurationError(
                "strategy.gather_outputs() joins the outputs for the latest batch, and none has been split. "
                "Take batches from strategy.shard(loader)."
            )
        self._has_gathered = True
        return cast(T, self._split.join(outputs, node))

    def finish_step(self, outputs: object, step_end: Callable[[Any], Any] | None) -> Any:
        if step_end is None or self._split is None:
            return super().finish_step(outputs, step_end)
        outputs = self.gather_outputs(outputs)
        feed = self.feed
        share, feed.batch_share, feed.gathered_rows = feed.batch_share, 1.0, self._split.rows
        try:
            with metrics_untouched() if self.context.replica.rank else nullcontext():  # the node's rows count once
                return step_end(outputs)
        finally:
            feed.batch_share, feed.gathered_rows = share, None

    def share_of_count(self, loss: Tensor) -> float:
        # Losses are weighted by feed.batch_share. That suits one over the node's rows too: the gather's backward sums
        # the ranks' gradients, and a node's shares add up to its weight. So there a count is shared out as well.
        if self._split is None or not (self._has_gathered and any(map(is_gather, nodes_behind(loss)))):
            return super().share_of_count(loss)
        is_filler = self.feed.micro_batch is not None and not self.feed.micro_batch.rows
        return 0.0 if is_filler else self._split.counts[self.context.replica.rank] / self._split.rows


class DP(DDP2):
    """``DDP2`` on one node: the loader's batch is the global batch."""

    needs = replace(DDP2.needs, distributed_type="dp", several_nodes=False)
