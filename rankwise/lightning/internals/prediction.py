"""Predictions from all ranks, once each and in one process's order."""

from __future__ import annotations

from collections.abc import Callable
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from rankwise.lightning.internals.fetching import current_fetch
from rankwise.lightning.internals.patches import Patches

if TYPE_CHECKING:
    from rankwise.lightning.bridge import Bridge

_NOTHING = object()


def install(trainer: Any, bridge: Bridge, patches: Patches) -> None:
    if bridge.world_size > 1:
        _Prediction(trainer.predict_loop, bridge, patches)


class _Prediction:
    def __init__(self, loop: Any, bridge: Bridge, patches: Patches) -> None:
        self._loop = loop
        self._bridge = bridge
        self._indices: dict[int, Any] = {}
        patches.around(loop, "_predict_step", self._step)
        patches.around(loop, "_get_batch_indices", self._batch_indices)
        patches.around(loop, "_on_predict_epoch_end", self._gather)

    def _step(self, stock: Callable[..., None], batch: Any, batch_idx: int, loader_idx: int, iterator: Any) -> None:
        loop, feed = self._loop, self._bridge.core.feed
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
        with feed.evaluating(filler=fetch.filler):
            if fetch.filler:
                self._keep_in_step(batch, batch_idx, loader_idx)
            else:
                stock(batch, batch_idx, loader_idx, None)

    def _keep_in_step(self, batch: Any, batch_idx: int, loader_idx: int) -> None:
        """``predict_step`` may communicate, so it runs. The batch hooks, where results get written, do not."""
        loop, bridge = self._loop, self._bridge
        batch = bridge.precision_plugin.convert_input(batch)
        batch = bridge.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader_idx)
        batch = bridge.batch_to_device(batch, dataloader_idx=loader_idx)
        arguments = loop._build_kwargs(batch, batch_idx, loader_idx if loop.num_dataloaders > 1 else None)
        bridge.namespace.module("trainer.call")._call_strategy_hook(
            loop.trainer, "predict_step", *loop._build_step_args_from_hook_kwargs(arguments, "predict_step")
        )

    def _batch_indices(self, stock: Callable[[Any], Any], loader: Any) -> Any:
        return self._indices or stock(loader)

    def _gather(self, stock: Callable[[], Any]) -> Any:
        own, loop, core = stock(), self._loop, self._bridge.core
        if own is None or not core.plan.options.gather_predictions:
            return own
        merged = []
        for predictions, reader in zip(loop._predictions, loop._combined_loader.driver.readers, strict=True):
            digests = core.gather_objects(reader.digests)
            if digests[0] is not None and all(other == digests[0] for other in digests):
                merged.append(predictions)  # every rank has read the whole loader
                continue
            parts = core.context.gather_parts(predictions)
            steps = zip_longest(*parts, fillvalue=_NOTHING)
            merged.append([batch for step in steps for batch in step if batch is not _NOTHING])
        return merged[0] if loop.num_dataloaders == 1 else merged
