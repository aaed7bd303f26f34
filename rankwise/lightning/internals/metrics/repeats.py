"""A short way for a call of ``self.log`` that Lightning has accepted before with the same arguments."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from rankwise.data.counts import Count
from rankwise.lightning.internals.metrics.sync import MetricSync, Record
from rankwise.lightning.internals.stock_types import ResultCollection, Trainer


class RepeatedCalls:
    """Lightning checks every call anew, and reads ``training_step``'s signature for it. That is most of its cost."""

    def __init__(self, trainer: Trainer, stock: Callable[..., None], syncs: Mapping[int, MetricSync]) -> None:
        self._trainer, self._stock, self._syncs = trainer, stock, syncs
        self._module, self._connector = trainer.lightning_module, trainer._logger_connector
        self._accepted: dict[tuple[str | None, str], tuple[object, ResultCollection, Record]] = {}

    def log(self, name: str, value: object, *args: Any, **options: Any) -> None:
        if args or type(value) is not Tensor or torch.compiler.is_compiling():
            self._stock(name, value, *args, **options)
            return
        fx, batch_size = self._module._current_fx_name, options.pop("batch_size", None)
        given = (batch_size is None, options)
        earlier, results, record = self._accepted.pop((fx, name), (None, None, None))
        # In a loop's first batch, and outside its batches, Lightning may also reset the totals.
        is_later_batch = results is not None and results.batch is not None and self._connector._first_loop_iter is False
        if record is not None and is_later_batch and earlier == given and not value.dim():
            record(value.detach().clone(), batch_size)
            self._connector._current_fx = fx
        else:
            results = self._trainer._results
            record = self._through_lightning(self._syncs.get(id(results)), name, value, batch_size, options)
        if results is not None and record is not None:
            self._accepted[fx, name] = (given, results, record)

    def _through_lightning(
        self, sync: MetricSync | None, name: str, value: Tensor, batch_size: Count | None, options: dict[str, Any]
    ) -> Record | None:
        if sync is not None:
            sync.latest = None
        self._stock(name, value, batch_size=batch_size, **options)
        return None if sync is None else sync.latest
