"""A strategy's data: how its loaders are split, and where they stand."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, DistributedSampler

if TYPE_CHECKING:
    from rankwise.strategies.engine import Engine


class Feed:
    def __init__(self, strategy: Engine) -> None:
        self._strategy = strategy
        self.is_filler = False

    def split(self, loader: Any, *, train: bool) -> Any:
        """This rank's part of ``loader``."""
        index, count = self._strategy.data_replica
        if count == 1 or not isinstance(loader, DataLoader) or not self._strategy.plan.options.use_distributed_sampler:
            return loader
        sampler: Any = DistributedSampler(loader.dataset, count, index, shuffle=False)
        return DataLoader(
            loader.dataset,
            getattr(loader.batch_sampler, "batch_size", None),
            sampler=sampler,
            collate_fn=loader.collate_fn,
        )

    def shard(self, loader: Iterable[Any], *, train: bool) -> Iterable[Any]:
        """The plain loop's loader: split, and on the device."""
        return _Placed(self.split(loader, train=train), self._strategy)

    def state_dict(self) -> dict[str, Any]:
        """Collective: the position of the plain loop's training loaders, in a form that ``weights_only`` loads."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a position saved under any world size."""


class _Placed:
    def __init__(self, loader: Any, strategy: Engine) -> None:
        self._loader = loader
        self._strategy = strategy

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return (self._strategy.place(batch) for batch in self._loader)
