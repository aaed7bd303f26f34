"""What ``self.log`` writes to. Logging never communicates: values are exchanged by name at fixed points."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import Any, TypeGuard, TypeVar, cast

import torch
from torch import Tensor

from rankwise.collectives.by_name import Contribution, NamedReducer
from rankwise.containers import without_mesh
from rankwise.data.counts import Count
from rankwise.data.feed import Feed
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import LightningModule, Metadata, ResultCollection, ResultMetric

K = TypeVar("K")
Record = Callable[[Tensor, Count | None], None]
"""Logs a further value and its batch size under the name and options of an earlier call."""


@dataclass(frozen=True, eq=False)
class Logged:
    """Enough about a logged name for a rank that never logged it to hold the result."""

    key: str
    fx: str
    name: str
    prog_bar: bool
    logger: bool
    on_step: bool
    on_epoch: bool
    reduce_fx: str
    enable_graph: bool
    add_dataloader_idx: bool
    dataloader_idx: int | None
    metric_attribute: str | None

    # Ranks may show one name differently, as with prog_bar=trainer.is_global_zero.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Logged) and self.key == other.key and self.reduce_fx == other.reduce_fx

    def __hash__(self) -> int:
        return hash(self.key)


@dataclass(kw_only=True)
class _Counted(Contribution):
    """A step's mean on a GPU, where its weight may be too. Reading that would make the host wait."""

    count: Count


class MetricSync:
    """Takes over one loop's result collection, which goes on holding each rank's own totals."""

    def __init__(
        self, results: ResultCollection, module: LightningModule, namespace: Namespace, feed: Feed, patches: Patches
    ) -> None:
        self._results = results
        self._module = module
        self._feed = feed
        self._lightning = namespace.module("trainer.connectors.logger_connector.result")
        self._stock_log, self._stock_cache = results.log, results._get_cache
        self._arguments: dict[str, tuple[Any, ...]] = {}
        self._shared: dict[str, Logged] = {}
        self._this_step: dict[Logged, Contribution] = {}
        self._earlier_steps: dict[tuple[int, Logged], Contribution] = {}
        self._step_reducer: NamedReducer[Any] = NamedReducer(feed.context.world)
        self._epoch_reducer: NamedReducer[Logged] = NamedReducer(feed.context.world)
        self.latest: Record | None = None
        patches.set(results, "log", torch.compiler.disable(self._log))
        if feed.context.world_size > 1:
            patches.set(results, "_get_cache", self._read)

    def _log(self, fx: str, name: str, value: object, *, batch_size: Count | None = None, **options: Any) -> None:
        self.latest = partial(self._record, fx, name, options)
        self.latest(value, batch_size)

    def _record(self, fx: str, name: str, options: dict[str, Any], value: Any, batch_size: Count | None) -> None:
        results, is_tensor = self._results, isinstance(value, Tensor)
        value = without_mesh(value)
        key = f"{fx}.{name}"
        if options["add_dataloader_idx"] and results.dataloader_idx is not None:
            key += f".{results.dataloader_idx}"
        ours = options["sync_dist_group"] is None or not is_tensor  # a torchmetric has a group of its own
        if ours:
            options["sync_dist_fn"] = self._lightning._Sync.no_op
            # A step that fetches for itself has no results.batch the first time.
            in_step = results.batch is not None or self._feed.open_batches > 0
            if is_tensor and in_step and self._feed.has_no_rows:
                return
            if (rows := self._feed.gathered_rows) is not None:
                if is_tensor and options["sync_dist"] and self._feed.context.replica.rank:
                    return  # the replica's first rank logs the same value
                batch_size = rows if batch_size is None else batch_size
        if is_tensor and batch_size is not None and options["reduce_fx"] in ("mean", "avg", torch.mean):
            # A mean of nothing is NaN, which a weight of 0 would not keep out.
            if isinstance(batch_size, Tensor) and batch_size.is_cuda:
                value = torch.where(batch_size == 0, 0, value)
            elif not (batch_size := _as_number(batch_size)) and ours:
                return
        arguments = (results.dataloader_idx, *options.values())
        item = results.get(key)
        if (
            is_tensor
            and self._arguments.get(key) == arguments
            and item is not None
            and item.value.device == value.device
        ):
            # Lightning's own path builds and deep-copies the metadata on every call, which is most of its cost.
            value = value.detach() if value.requires_grad and not options["enable_graph"] else value
            if ours and options["on_step"] and not options["on_epoch"] and value.dtype is torch.float32:
                _set(item, value=value, _forward_cache=value)  # all that update() comes to without an epoch's total
            else:
                item.update(value, results._extract_batch_size(item, cast(int, batch_size), item.meta))
            _set(item, has_reset=False)
        else:
            if item is not None and key not in self._arguments and not item.update_called:
                del results[key]  # made by _item, with another rank's options
            self._stock_log(fx, name, value, batch_size=batch_size, **options)
            self._arguments[key], item = arguments, results[key]
            if ours and not options["rank_zero_only"] and (options["sync_dist"] or not is_tensor):
                self._shared[key] = _describe(key, fx, item.meta)
        if is_tensor and options["on_step"] and (logged := self._shared.get(key)):
            self._this_step[logged] = self._contribution(item._forward_cache, logged.reduce_fx, batch_size)

    def _contribution(self, value: Tensor, op: str, count: Count | None) -> Contribution:
        if count is None or op != "mean":
            return Contribution(value, op, self._feed.batch_weight)
        if self._feed.context.device.type == "cuda":
            return _Counted(value, op, count=count)
        return Contribution(value, op, float(count))

    def _reduce_steps(self, reducer: NamedReducer[Any], own: dict[K, Contribution]) -> dict[K, Tensor]:
        dtypes = [item.value.dtype for item in self._results.values() if item.is_tensor]
        narrow = torch.float64 not in (torch.get_default_dtype(), *dtypes)
        if self._feed.context.device.type != "cuda":
            return reducer.reduce(own, narrow=narrow)
        # A counted mean travels as two means, of value times count and of the count.
        parts: dict[tuple[K, bool], Contribution] = {}
        for name, part in own.items():
            if isinstance(part, _Counted):
                parts[name, True] = Contribution(torch.zeros_like(part.value) + part.count)
            parts[name, False] = Contribution(part.value * part.count) if isinstance(part, _Counted) else part
        reduced = reducer.reduce(parts, narrow=narrow)
        return {
            name: value / reduced[name, True] if (name, True) in reduced else value
            for (name, is_count), value in reduced.items()
            if not is_count
        }

    def _read(self, item: ResultMetric, on_step: bool) -> Tensor | None:
        if not (on_step or item.is_tensor or item.meta.sync.rank_zero_only) and item._computed is None:
            return None  # computing a torchmetric communicates, and often only rank zero's progress bar is reading
        return self._stock_cache(item, on_step)

    def exchange_step(self, *, flag: bool = False) -> bool:
        """Collective: replace this step's values by their reductions. Returns whether any rank has set ``flag``."""
        own = cast("dict[Logged | None, Contribution]", self._counted(self._this_step))
        self._this_step = {}
        if flag:
            own[None] = Contribution(torch.zeros((), device="cpu"))
        reduced = self._reduce_steps(self._step_reducer, own)
        for logged, value in reduced.items():
            if logged is not None:
                item = self._item(logged)
                _set(item, _forward_cache=value.to(item.value.dtype))
        return None in reduced

    def hold_step(self, step: int) -> None:
        """Keep an evaluation step's values for ``exchange_held_steps``: ranks may run unequally many steps."""
        for logged, part in self._this_step.items():
            self._results[logged.key]._forward_cache = None  # or the loggers would get this rank's own value now
            self._earlier_steps[step, logged] = part
        self._this_step = {}

    def exchange_held_steps(self) -> dict[int, dict[str, Tensor]]:
        """Collective: the reduced values of the steps held so far, by step and by the name that loggers use."""
        own, self._earlier_steps, self._this_step = self._earlier_steps, {}, {}
        reducer: NamedReducer[Any] = NamedReducer(self._feed.context.world)
        steps: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for (step, logged), value in self._reduce_steps(reducer, self._counted(own)).items():
            if (item := self._item(logged)).meta.logger:
                steps[step][self._results._forked_name(item, True)[1]] = value.to(item.value.dtype)
        return dict(sorted(steps.items()))

    def exchange_epoch(self) -> None:
        """Collective: compute each epoch value from all ranks' totals. The totals stay, so it can be repeated."""
        own = {
            logged: _total_of(item, logged)
            for logged in self._shared.values()
            if logged.on_epoch and _has_total(item := self._results.get(logged.key))
        }
        for logged, value in self._epoch_reducer.reduce(self._counted(own)).items():
            item = self._item(logged)
            if item.is_tensor:
                item._computed = value.to(item.value.dtype)
            elif item._computed is None:
                item._computed = item.value.compute()

    def _counted(self, own: dict[K, Contribution]) -> dict[K, Contribution]:
        return {} if self._feed.context.repeats_rows else own

    def _item(self, logged: Logged) -> Any:
        """The entry for a name, made empty if only other ranks have logged it."""
        if logged.key not in self._results:
            options = asdict(logged)
            del options["key"]
            if logged.add_dataloader_idx and logged.dataloader_idx is not None:
                options["fx"] += f".{logged.dataloader_idx}"
            meta = self._lightning._Metadata(**options)
            is_tensor = logged.metric_attribute is None
            meta.sync = self._lightning._Sync(_should=is_tensor, fn=self._lightning._Sync.no_op)
            item = self._results[logged.key] = self._lightning._ResultMetric(meta, is_tensor)
            if logged.metric_attribute is not None:
                item.value = self._module.get_submodule(logged.metric_attribute)
        item = self._results[logged.key]
        _set(item, has_reset=False)
        return item


def _set(item: object, **attributes: object) -> None:
    """An entry is an ``nn.Module``, whose ``__setattr__`` takes longer than the arithmetic on a scalar."""
    vars(item).update(attributes)


def _as_number(count: Count) -> float:
    """An int if possible: Lightning would add up floats in 32 bits."""
    number = float(count)
    return int(number) if number.is_integer() else number


def _describe(key: str, fx: str, meta: Metadata) -> Logged:
    names = {field.name for field in fields(Logged)} - {"key", "fx", "reduce_fx"}
    same = {name: getattr(meta, name) for name in names}
    return Logged(key=key, fx=fx, reduce_fx=meta.reduce_fx.__name__, **same)


def _total_of(item: ResultMetric, logged: Logged) -> Contribution:
    if not item.is_tensor:
        return Contribution(torch.zeros((), device="cpu"), "sum")  # only says that the metric is to be computed
    if logged.reduce_fx != "mean":
        return Contribution(item.value, logged.reduce_fx)
    samples = float(item.cumulated_batch_size)
    return Contribution(item.value.double() / samples if item.value.is_cpu else item.value / samples, "mean", samples)


def _has_total(item: ResultMetric | None) -> TypeGuard[ResultMetric]:
    return item is not None and item.update_called and not item.has_reset
