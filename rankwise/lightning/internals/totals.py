"""Carrying the running totals of ``self.log(on_epoch=True)`` over a mid-epoch checkpoint."""

from __future__ import annotations

from typing import Any

import torch

_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")


def read(results: Any) -> list[dict[str, Any]]:
    """This rank's totals so far, as plain values."""
    found = []
    for key, item in results.items():
        meta = item.meta
        if item.is_tensor and meta.on_epoch and item.update_called and not item.has_reset and meta.sync.group is None:
            count = int(item.cumulated_batch_size) if meta.is_mean_reduction else 1
            options = {name: getattr(meta, name) for name in _OPTIONS} | {
                "reduce_fx": meta.reduce_fx.__name__,
                "sync_dist": meta.sync.should,
                "rank_zero_only": meta.sync.rank_zero_only,
            }
            if count:
                total = {"key": key, "fx": meta.fx, "name": meta.name, "value": float(item.value) / count}
                found.append(total | {"count": count, "options": options})
    return found


def add(results: Any, totals: list[dict[str, Any]], device: torch.device) -> None:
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
