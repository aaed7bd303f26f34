"""Carrying the running totals of ``self.log(on_epoch=True)`` over a mid-epoch checkpoint."""

from typing import Any, NamedTuple

import torch

from rankwise.lightning.internals.stock_types import ResultCollection

_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")


class RunningTotal(NamedTuple):
    key: str
    meta: Any
    value: Any
    rows: Any


def hold(results: ResultCollection) -> list[RunningTotal]:
    """This rank's totals so far. Cheap enough for every step: Lightning replaces these tensors and never edits them."""
    return [
        RunningTotal(key, item.meta, item.value, item.cumulated_batch_size if item.meta.is_mean_reduction else 1)
        for key, item in results.items()
        if item.is_tensor and item.meta.on_epoch and item.update_called and not item.has_reset
    ]


def as_plain_values(held: list[RunningTotal]) -> list[dict[str, Any]]:
    found = []
    for key, meta, value, rows in held:
        if meta.sync.group is None and (count := int(rows)):
            options = {name: getattr(meta, name) for name in _OPTIONS} | {
                "reduce_fx": meta.reduce_fx.__name__,
                "sync_dist": meta.sync.should,
                "rank_zero_only": meta.sync.rank_zero_only,
            }
            total = {"key": key, "fx": meta.fx, "name": meta.name, "value": float(value) / count}
            found.append(total | {"count": count, "options": options})
    return found


def add(results: ResultCollection, totals: list[dict[str, Any]], device: torch.device) -> None:
    """Call at the epoch's end, by when the resumed run has logged the names with arguments of its own, if at all."""
    for total in totals:
        item = results.get(total["key"])
        if item is None:
            options = total["options"] | {"reduce_fx": getattr(torch, total["options"]["reduce_fx"])}
            results.log(
                total["fx"],
                total["name"],
                torch.tensor(total["value"], device=device),
                batch_size=total["count"],
                sync_dist_fn=None,
                sync_dist_group=None,
                metric_attribute=None,
                **options,
            )
        elif item.is_tensor:
            last_step = item._forward_cache
            results.update_metrics(total["key"], item.value.new_tensor(total["value"]), total["count"])
            item._forward_cache = last_step
