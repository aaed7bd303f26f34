"""Predictions from all ranks, once each and in one process's order."""

from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from typing import Any

from rankwise.data.feed import Feed
from rankwise.lightning.internals.data import own_lists
from rankwise.lightning.internals.data.fetching import current_fetch, readers_of
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import Trainer

_NOTHING = object()


class Prediction:
    def __init__(self, trainer: Trainer, namespace: Namespace, feed: Feed, patches: Patches) -> None:
        self._trainer = trainer
        self._loop = loop = trainer.predict_loop
        self._namespace = namespace
        self._feed = feed
        self._indices: dict[int, Any] = {}
        patches.around(loop, "_predict_step", self._step)
        patches.around(loop, "_get_batch_indices", self._batch_indices)
        patches.around(loop, "_on_predict_epoch_end", self._gather)

    def _step(
        self, stock: Callable[..., None], batch: object, batch_idx: int, loader_idx: int, iterator: Iterator[Any]
    ) -> None:
        loop, feed = self._loop, self._feed
        if iterator is not None:  # the step fetches for itself
            stock(batch, batch_idx, loader_idx, iterator)
            fetch = current_fetch(loop)
            if fetch is not None and fetch.filler and loop.return_predictions:
                loop._predictions[fetch.loader].pop()
            return
        fetch = current_fetch(loop)
        assert fetch is not None
        indices = getattr(fetch.cursors[loader_idx], "indices", None)
        self._indices = {} if indices is None else {batch_idx: indices}
        with own_lists.evaluating(self._trainer, feed, filler=fetch.filler):
            if fetch.filler:
                self._keep_in_step(batch, batch_idx, loader_idx)
            else:
                stock(batch, batch_idx, loader_idx, None)

    def _keep_in_step(self, batch: object, batch_idx: int, loader_idx: int) -> None:
        """``predict_step`` may communicate, so it runs. The batch hooks, where results get written, do not."""
        loop, trainer = self._loop, self._loop.trainer
        call = self._namespace.module("trainer.call")._call_strategy_hook
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader_idx)
        batch = call(trainer, "batch_to_device", batch, dataloader_idx=loader_idx)
        arguments = loop._build_kwargs(batch, batch_idx, loader_idx if loop.num_dataloaders > 1 else None)
        call(trainer, "predict_step", *loop._build_step_args_from_hook_kwargs(arguments, "predict_step"))

    def _batch_indices(self, stock: Callable[[Any], Any], loader: Iterable[Any]) -> Any:
        return self._indices or stock(loader)

    def _gather(self, stock: Callable[[], Any]) -> Any:
        own, loop, context = stock(), self._loop, self._feed.context
        if own is None or not context.options.gather_predictions:
            return own
        merged = []
        for predictions, reader in zip(loop._predictions, readers_of(loop), strict=True):
            digests = context.world.gather_objects(reader.digests)
            if digests[0] is not None and all(other == digests[0] for other in digests):
                merged.append(predictions)  # every rank has read the whole loader
                continue
            parts = context.gather_parts(predictions)
            steps = zip_longest(*parts, fillvalue=_NOTHING)
            merged.append([batch for step in steps for batch in step if batch is not _NOTHING])
        return merged[0] if loop.num_dataloaders == 1 else merged
