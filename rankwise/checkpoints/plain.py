"""``strategy.save`` and ``strategy.load`` for plain loops, in Lightning's layout."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rankwise.checkpoints import layout, storage
from rankwise.checkpoints.deferred import fetch_all
from rankwise.checkpoints.failures import reported
from rankwise.checkpoints.files import PathLike
from rankwise.checkpoints.restoring import Restorer
from rankwise.checkpoints.saves import Saves
from rankwise.checkpoints.snapshot import Snapshot
from rankwise.checkpoints.state import TrainingState
from rankwise.context import RankContext
from rankwise.data import Feed
from rankwise.diagnostics.activity import operation
from rankwise.errors import CheckpointError, ConfigurationError

_LAYOUT_OF_LIGHTNING = "2.5.0"  # Lightning refuses a checkpoint that names no version, and migrates by it
_RESERVED = (
    layout.OURS,
    layout.WEIGHTS,
    layout.OPTIMIZERS,
    layout.SCHEDULERS,
    layout.LOSS_SCALE,
    layout.LIGHTNING_VERSION,
)


class Run(Protocol):
    """What a plain loop's checkpoint is made from."""

    context: RankContext
    saves: Saves
    feed: Feed
    attached: bool
    state: TrainingState
    optimizers: list[Optimizer]
    schedulers: list[Any]
    scaler: Any


@dataclass
class _Items:
    """A call's keyword arguments, sorted by where the checkpoint keeps them."""

    has_model: bool = False
    optimizers: dict[str, Optimizer] = field(default_factory=dict)
    schedulers: dict[str, Any] = field(default_factory=dict)
    others: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def sort(cls, run: Run, given: dict[str, Any]) -> _Items:
        items, module = cls(), getattr(run, "module", None)
        for own in run.optimizers:  # in the strategy's order, which is a Trainer's too
            items.optimizers |= {name: own for name, item in given.items() if item is own}
        for name, item in given.items():
            if isinstance(item, nn.Module) and module is not None and _is_or_wraps(item, module):
                items.has_model = True
            elif isinstance(item, LRScheduler) or any(item is own for own in run.schedulers):
                items.schedulers[name] = item
            elif name in _RESERVED:
                raise ConfigurationError(f"{name}= is a name that the checkpoint's layout uses. Choose another.")
            elif name not in items.optimizers:
                items.others[name] = item
        if items.optimizers:
            for index, own in enumerate(run.schedulers):
                if not any(own is item for item in items.schedulers.values()):
                    items.schedulers[f"strategy.schedulers[{index}]"] = own
        return items


def _is_or_wraps(item: nn.Module, module: nn.Module) -> bool:
    """True for the model, its handle, and ``torch.compile`` of either."""
    item = getattr(item, "_orig_mod", item)
    return module in (item, getattr(item, "module", None)) or item is getattr(module, "_orig_mod", None)


def save(run: Run, path: PathLike, given: dict[str, Any]) -> None:
    with operation("save_checkpoint", sealed=True):
        _save(run, path, _Items.sort(run, given))


def load(run: Run, path: PathLike, given: dict[str, Any], *, weights_only: bool = True) -> dict[str, Any]:
    with operation("load_checkpoint", sealed=True):
        return _load(run, path, _Items.sort(run, given), weights_only)


def _save(run: Run, path: PathLike, items: _Items) -> None:
    run.saves.finish()  # before the next copy of the state is made
    snapshot = Snapshot(run.context.world) if storage.is_sharded(run.context) else None
    keep = run.context.rank == 0
    checkpoint: dict[str, Any] = {layout.LIGHTNING_VERSION: _LAYOUT_OF_LIGHTNING}
    if items.has_model:
        state = run.state
        checkpoint[layout.WEIGHTS] = snapshot.weights(state) if snapshot else state.weights(keep=keep)
    if items.optimizers:
        state = run.state
        checkpoint[layout.OPTIMIZERS] = [
            snapshot.optimizer_state(state, optimizer) if snapshot else state.optimizer_state(optimizer, keep=keep)
            for optimizer in items.optimizers.values()
        ]
        if run.scaler is not None:
            checkpoint[layout.LOSS_SCALE] = run.scaler.state_dict()
    checkpoint[layout.SCHEDULERS] = [scheduler.state_dict() for scheduler in items.schedulers.values()]
    for name, item in items.others.items():
        checkpoint[name] = item.state_dict() if hasattr(item, "state_dict") else item
    checkpoint[layout.OURS] = {
        "names": {layout.OPTIMIZERS: list(items.optimizers), layout.SCHEDULERS: list(items.schedulers)},
        "data": run.feed.state_dict(),
    }
    storage.complete(run.context, checkpoint)
    storage.save(run.context, run.saves, checkpoint, path, snapshot, overlap=run.attached)


def _load(run: Run, path: PathLike, items: _Items, weights_only: bool) -> dict[str, Any]:
    for name, item in items.others.items():
        if not hasattr(item, "load_state_dict"):
            raise ConfigurationError(
                f"{name}={item!r} cannot be restored in place: it has no load_state_dict. "
                f"Leave it out, and read it from the result, as in strategy.load(...)[{name!r}]."
            )
    run.saves.finish()
    with reported("load", path, run.context.world):
        checkpoint = storage.read(path, weights_only=weights_only)
        ours = isinstance(checkpoint, dict) and layout.OURS in checkpoint
        layout.check(checkpoint, layout.OURS if ours else layout.WEIGHTS)
        for key in ([layout.WEIGHTS] if items.has_model else []) + list(items.others):
            if key not in checkpoint:
                raise CheckpointError(_lacks("model" if key == layout.WEIGHTS else key))
        optimizers = _pair(checkpoint, layout.OPTIMIZERS, items.optimizers)
        schedulers = _pair(checkpoint, layout.SCHEDULERS, items.schedulers)
    if items.has_model or optimizers:
        restorer = Restorer(path, run.state, run.context.world)
        for optimizer, saved in optimizers:
            restorer.check_optimizer(optimizer, saved)
        if items.has_model:
            restorer.weights(checkpoint[layout.WEIGHTS])
        for optimizer, saved in optimizers:
            restorer.optimizer(optimizer, saved)
    with reported("load", path, run.context.world):
        for item, saved in (*schedulers, *((item, checkpoint.pop(name)) for name, item in items.others.items())):
            item.load_state_dict(fetch_all(saved))
    if optimizers:  # weights alone, as for evaluation or fine-tuning, leave the run where it is
        if run.scaler is not None and checkpoint.get(layout.LOSS_SCALE):
            run.scaler.load_state_dict(checkpoint[layout.LOSS_SCALE])
        if (position := checkpoint.get(layout.OURS, {}).get("data")) is not None:
            run.feed.load_state_dict(position)
    return {key: value for key, value in checkpoint.items() if key not in _RESERVED}


def _pair(checkpoint: dict[str, Any], key: str, wanted: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Each item with its saved state: by the name that it was saved under or else, as from a Trainer, by position."""
    states = checkpoint.get(key, [])
    names = checkpoint.get(layout.OURS, {}).get("names", {}).get(key, [])
    if all(name in names for name in wanted):
        return [(item, states[names.index(name)]) for name, item in wanted.items()]
    if len(states) == len(wanted) and not any(name in names for name in wanted):
        return list(zip(wanted.values(), states, strict=True))
    if not states:
        raise CheckpointError(_lacks(next(iter(wanted))))
    raise CheckpointError(
        f"its {key} are {names or f'{len(states)} unnamed ones'}, and {list(wanted)} were asked for. "
        "Pass the same ones as were saved."
    )


def _lacks(name: str) -> str:
    return f"it holds nothing for {name}=. Leave that out, or load a checkpoint that was saved with it."
