"""Taking back what a filler batch does to torchmetrics, wherever the metrics are kept."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from torchmetrics import Metric

Snapshots = dict[int, tuple["Metric", dict[str, Any]]]

# The class is patched, for the length of such a batch, because a metric may be a local variable that we cannot find.
_lock = threading.Lock()
_watches: list[tuple[int, Callable[[], bool], Snapshots]] = []  # replicas may be threads
_stock_setattr: Any = None


@contextmanager
def metrics_untouched(when: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Undo the metric updates that this thread makes inside the block while ``when()`` holds."""
    global _stock_setattr
    torchmetrics = sys.modules.get("torchmetrics")
    if torchmetrics is None:
        yield
        return
    snapshots: Snapshots = {}
    watch = (threading.get_ident(), when, snapshots)
    with _lock:
        if not _watches:
            _stock_setattr, torchmetrics.Metric.__setattr__ = torchmetrics.Metric.__setattr__, _watched_setattr
        _watches.append(watch)
    try:
        yield
    finally:
        with _lock:
            _watches[:] = [other for other in _watches if other is not watch]
            if not _watches:
                torchmetrics.Metric.__setattr__ = _stock_setattr
        for metric, state in snapshots.values():
            _put_back(metric, state)


def _watched_setattr(metric: Metric, name: str, value: object) -> None:
    # update() and forward() each set one of these before they touch any state.
    if name in ("_computed", "_update_count") and "_defaults" in vars(metric):
        for thread, when, snapshots in tuple(_watches):
            if thread == threading.get_ident() and id(metric) not in snapshots and when():
                snapshots[id(metric)] = (metric, _state_of(metric))
    _stock_setattr(metric, name, value)


def _state_of(metric: Metric) -> dict[str, Any]:
    values = {name: getattr(metric, name) for name in metric._defaults}
    copies = {name: value.clone() if isinstance(value, Tensor) else list(value) for name, value in values.items()}
    return copies | {"_update_count": metric._update_count}


def _put_back(metric: Metric, state: dict[str, Any]) -> None:
    if metric._update_count == 0:
        return  # reset since, as on the other ranks
    for name in state.keys() & metric._defaults.keys():
        value, now = state[name], getattr(metric, name)
        if isinstance(value, list) and isinstance(now, list):
            # torchmetrics gathers lists entry by entry, so keep entries of the right type and width, without rows.
            added = [entry for entry in now[len(value) :] if isinstance(entry, Tensor)]
            value += [entry.reshape(-1)[:0] if entry.ndim == 0 else entry[:0] for entry in added]
        setattr(metric, name, value)
    metric._update_count = max(state["_update_count"], 1)  # at 0, compute() warns that it was never updated
    metric._computed = None
