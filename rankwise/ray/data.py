"""Splitting Ray datasets without losing rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ray.train
from ray.actor import ActorHandle
from ray.data import DataIterator, Dataset

from rankwise.errors import ConfigurationError
from rankwise.ray import compat


class DataConfig(ray.train.DataConfig):  # type: ignore[misc]
    """Ray Train's ``DataConfig``, which drops up to a row a worker so that all shards are equal, with exceptions.

    Args:
        keep_all_rows: The datasets whose shards may be uneven, so that evaluation counts every row.
        **arguments: Those of ``ray.train.DataConfig``.
    """

    def __init__(self, keep_all_rows: Sequence[str] | str, **arguments: Any) -> None:
        compat.RAY_TRAIN.require()
        super().__init__(**arguments)
        self._uneven = [keep_all_rows] if isinstance(keep_all_rows, str) else list(keep_all_rows)
        split = arguments.get("datasets_to_split", "all")
        if split != "all" and (whole := [name for name in self._uneven if name not in split]):
            raise ConfigurationError(
                f"keep_all_rows names {whole}, which datasets_to_split={split} leaves whole. Name them in both."
            )

    def configure(
        self,
        datasets: dict[str, Dataset],
        world_size: int,
        worker_handles: list[ActorHandle] | None,
        worker_node_ids: list[str] | None,
        **kwargs: Any,
    ) -> list[dict[str, DataIterator]]:
        even = {name: dataset for name, dataset in datasets.items() if name not in self._uneven}
        shards = list(super().configure(even, world_size, worker_handles, worker_node_ids, **kwargs))
        for name in datasets.keys() - even.keys():
            dataset = Dataset.copy(datasets[name])
            dataset.context.execution_options = self._resolve_execution_options(name)
            for of_rank, shard in zip(shards, dataset.streaming_split(world_size, equal=False), strict=True):
                of_rank[name] = shard
        return shards
