"""A loader from ``setup_dataloaders``, which does not say whether it is for training or for evaluation."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, cast

import torch
from torch.utils.data import DataLoader

from rankwise.data.feed import Shard
from rankwise.data.inspection import is_map_style, is_split_already, length_of
from rankwise.errors import ConfigurationError
from rankwise.lightning.fabric.models import FabricModels
from rankwise.strategies import Strategy


class SplitLoader:
    """A pass evaluates if it starts without gradients or, on a loader that has never trained, in eval mode."""

    def __init__(
        self, core: Strategy, models: FabricModels, loader: DataLoader[Any], move: Callable[[Any], Any]
    ) -> None:
        self._core, self._models, self._loader = core, models, loader
        # No method: in a cycle, a loader that the script has dropped would linger, and take its successor's position.
        self._place = lambda batch: move(core.take_share(batch))
        self._shards: dict[bool, Shard] = {}
        self._has_trained = False
        self._latest: bool | None = None
        # Both now, on all ranks, so that one rank alone can ask for the length.
        self._shard(train=False)
        with suppress(ConfigurationError):  # an error that concerns only training comes again when it is trained on
            self._shard(train=True)

    @property
    def shown(self) -> Any:
        """A loader of this rank's part, whose attributes users see."""
        return self._shard(train=True in self._shards)._track.reader.shown

    def _shard(self, *, train: bool) -> Shard:
        core = self._core
        if train not in self._shards:
            with warnings.catch_warnings():  # about a habit of the Trainer's, which Fabric does not have
                warnings.filterwarnings("ignore", "The training loader has shuffle=False")
                self._shards[train] = cast(Shard, core.feed.shard(self._loader, self._place, train=train))
        return self._shards[train]

    def _would_train(self) -> bool:
        return torch.is_grad_enabled() and (self._has_trained or not self._models.are_evaluating)

    def __len__(self) -> int:
        """Of the latest pass, which a loop divides its sums by. The two kinds may differ by one batch."""
        train = self._would_train() if self._latest is None else self._latest
        return len(self._shard(train=train and True in self._shards))

    def __iter__(self) -> Iterator[Any]:
        core, train = self._core, self._would_train()
        self._latest, self._has_trained = train, self._has_trained or train
        core.feed.after_training_pass = core._after_epoch
        before = self._models.forwards.copy()
        yield from self._shard(train=train)
        if not (train or core.feed.was_asked_about_filler):
            self._warn_if_uneven(
                "some get a last batch that only keeps them in step. torchmetrics leaves it out. In your own sums, "
                "skip it `if fabric.strategy.is_filler`.",
                key="fillers in Fabric",
            )
        elif train and list(self._models.forwards - before) == [False]:
            self._warn_if_uneven(
                "some rows were counted twice: this pass began with gradients on, and was split as a training one. "
                "Put the whole `for` loop under torch.no_grad().",
                key="padded evaluation in Fabric",
            )

    def _warn_if_uneven(self, consequence: str, key: str) -> None:
        context, loader = self._core.context, self._loader
        if not (is_map_style(loader) and loader.batch_size) or loader.drop_last or is_split_already(loader):
            return
        rows, parts = length_of(loader.sampler) or 0, context.data_replica[1]
        if rows % parts and context.options.exact_eval and context.options.use_distributed_sampler:
            context.warn_once(f"{parts} ranks cannot share {rows} evaluation rows equally, so {consequence}", key=key)
