"""``strategy.save`` and ``strategy.load`` for plain loops, in Lightning's layout."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rankwise.checkpoints import index, layout, lineage, storage
from rankwise.checkpoints.deferred import fetch_all
from rankwise.checkpoints.failures import reported
from rankwise.checkpoints.files import Location, PathLike
from rankwise.checkpoints.restarts import Survey
from rankwise.checkpoints.restoring import Restorer
from rankwise.checkpoints.saves import Saves, Series
from rankwise.checkpoints.snapshot import Snapshot
from rankwise.checkpoints.state import PartitionedState, TrainingState
from rankwise.context import RankContext
from rankwise.data import Feed
from rankwise.diagnostics.activity import operation
from rankwise.errors import CheckpointError, ConfigurationError
from rankwise.plan import Plan
from rankwise.rank_zero import rank_zero_info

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
    schedulers: list[Any]
    scaler: Any

    @property
    def plan(self) -> Plan: ...

    @property
    def states(self) -> list[TrainingState]: ...


@dataclass
class _Items:
    """A call's keyword arguments, sorted by where the checkpoint keeps them."""

    models: dict[str, TrainingState] = field(default_factory=dict)
    """The first is kept where Lightning keeps weights, and each other one under its name."""
    optimizers: dict[str, Optimizer] = field(default_factory=dict)
    state_of: dict[Optimizer, TrainingState] = field(default_factory=dict)
    schedulers: dict[str, Any] = field(default_factory=dict)
    others: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def sort(cls, run: Run, given: dict[str, Any]) -> _Items:
        items, states = cls(), run.states
        items.state_of = {own: state for state in states for own in state.optimizers}
        for own in items.state_of:  # in the strategy's order, which is a Trainer's too
            items.optimizers |= {name: own for name, item in given.items() if item is own}
        held = {name: state for state in reversed(states) for name, item in given.items() if _is_or_wraps(item, state)}
        for name in sorted(held, key=lambda name: (name != "model", not held[name].optimizers)):
            if held[name] not in items.models.values():
                items.models[name] = held[name]
        for name, item in given.items():
            if name in held and (name not in _RESERVED or name == next(iter(items.models))):
                continue
            if isinstance(item, LRScheduler) or any(item is own for own in run.schedulers):
                items.schedulers[name] = item
            elif name in _RESERVED:
                raise ConfigurationError(f"{name}= is a name that the checkpoint's layout uses. Choose another.")
            elif name not in items.optimizers:
                items.others[name] = item
        if items.optimizers:
            for number, own in enumerate(run.schedulers):
                if not any(own is item for item in items.schedulers.values()):
                    items.schedulers[f"strategy.schedulers[{number}]"] = own
        return items


def _is_or_wraps(item: object, state: TrainingState) -> bool:
    """True for the model, its handle, and ``torch.compile`` of either."""
    if not isinstance(item, nn.Module):
        return False
    item, module = getattr(item, "_orig_mod", item), state.module
    return module in (item, getattr(item, "module", None)) or item is getattr(module, "_orig_mod", None)


def save(run: Run, path: PathLike, given: dict[str, Any]) -> None:
    items = _Items.sort(run, given)
    saves, job = run.saves, run.context.layout

    def note(path: PathLike) -> None:
        if items.models and lineage.can_restart(job):
            index.note_in_series(_series(run, path, items), path, job)

    with operation("save_checkpoint", sealed=True), saves.next_save(run.context.control), saves.noting_paths(note):
        _save(run, path, items)


def load(run: Run, path: PathLike, given: dict[str, Any], *, weights_only: bool = True) -> dict[str, Any]:
    with operation("load_checkpoint", sealed=True):
        return _load(run, path, _Items.sort(run, given), weights_only)


def resume(run: Run, path: PathLike, given: dict[str, Any], *, weights_only: bool = True) -> dict[str, Any] | None:
    context, items = run.context, _Items.sort(run, given)
    if not lineage.can_restart(context.layout):
        return None
    with operation("load_checkpoint", sealed=True):
        run.saves.finish()
        survey = Survey()
        with reported("load", path, context.world):
            if context.rank == 0:
                survey = _survey(run, path, items, weights_only)
        load = partial(_load, run, items=items, weights_only=weights_only)
        found = context.world.broadcast(survey).load_newest(context, load)
    if found is not None and found[0] != str(path):
        rank_zero_info(
            "This job was restarted, and resumes from its own checkpoint %s, in place of %s.", found[0], path
        )
    return None if found is None else found[1]


def _survey(run: Run, path: PathLike, items: _Items, weights_only: bool) -> Survey:
    """``path`` comes first. The others of its series count only if it is damaged, or its last save did not finish."""
    job, peek, name = run.context.layout, partial(storage.peek, weights_only=weights_only), index.lasting_name(path)
    listed = index.series_with(path, job) if items.models else []
    survey = Survey.of([str(path)], run.context, peek)
    if not (survey.own or listed or job.requeues or job.attempt):
        return Survey()  # whatever is there is another job's
    if not listed:
        survey.replaced.clear()  # nothing says that this job ever saved there
    elif not survey.unreadable:
        others = Survey.of([other for other in listed if other != name], run.context, peek)
        survey.add_fallbacks(others, begun_earlier=listed[listed.index(name) + 1 :])
    if items.models:
        _series(run, path, items).paths = listed or [index.lasting_name(own) for own in survey.own]
    return survey


def _series(run: Run, path: PathLike, items: _Items) -> Series:
    """A checkpoint stands in for another only if it holds the same model and optimizers."""
    module = next(iter(items.models.values())).module
    return run.saves.series(module, (Location.of(path).parent.path, *items.optimizers))


def _save(run: Run, path: PathLike, items: _Items) -> None:
    snapshot = Snapshot(run.context.world) if storage.is_sharded(run.context) else None
    keep = run.context.rank == 0
    checkpoint: dict[str, Any] = {layout.LIGHTNING_VERSION: _LAYOUT_OF_LIGHTNING}
    for number, (name, state) in enumerate(items.models.items()):
        weights = snapshot.weights(state) if snapshot else state.weights(keep=keep)
        checkpoint[name if number else layout.WEIGHTS] = weights
    if items.optimizers:
        checkpoint[layout.OPTIMIZERS] = [
            snapshot.optimizer_state(state, optimizer) if snapshot else state.optimizer_state(optimizer, keep=keep)
            for optimizer, state in ((each, items.state_of[each]) for each in items.optimizers.values())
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
    storage.complete(run.context, run.plan, run.saves, checkpoint)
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
        mapped = bool(run.states) and all(isinstance(state, PartitionedState) for state in run.states)
        loaded = storage.read(path, weights_only=weights_only, mapped=mapped)
        checkpoint = loaded.checkpoint
        ours = isinstance(checkpoint, dict) and layout.OURS in checkpoint
        layout.check(checkpoint, layout.OURS if ours else layout.WEIGHTS)
        models = _keys_of_models(checkpoint, items.models)
        for key in items.others:
            if key not in checkpoint:
                raise CheckpointError(_lacks(key))
        optimizers = _pair(checkpoint, layout.OPTIMIZERS, items.optimizers)
        schedulers = _pair(checkpoint, layout.SCHEDULERS, items.schedulers)
    storage.confirm_same(path, loaded, run.context.world)
    run.saves.note_loaded(checkpoint)
    restorers = {own: Restorer(path, items.state_of[own], run.context.world) for own, _ in optimizers}
    for optimizer, saved in optimizers:
        restorers[optimizer].check_optimizer(optimizer, saved)
    optimizers = [  # fetched now if they fit, so that damage shows before the weights have changed
        (own, saved if isinstance(items.state_of[own], PartitionedState) else restorers[own].fetch(saved))
        for own, saved in optimizers
    ]
    for key, state in models.items():
        Restorer(path, state, run.context.world).weights(checkpoint.pop(key))
    for optimizer, saved in optimizers:
        restorers[optimizer].optimizer(optimizer, saved)
    with reported("load", path, run.context.world):
        for item, saved in (*schedulers, *((item, checkpoint.pop(name)) for name, item in items.others.items())):
            item.load_state_dict(fetch_all(saved))
    if optimizers:  # weights alone, as for evaluation or fine-tuning, leave the run where it is
        if run.scaler is not None and checkpoint.get(layout.LOSS_SCALE):
            run.scaler.load_state_dict(checkpoint[layout.LOSS_SCALE])
        if (position := checkpoint.get(layout.OURS, {}).get("data")) is not None:
            run.feed.load_state_dict(position)
    return {key: value for key, value in checkpoint.items() if key not in _RESERVED}


def _keys_of_models(checkpoint: dict[str, Any], models: dict[str, TrainingState]) -> dict[str, TrainingState]:
    """Each model by the entry that holds its weights: the one of its name or else, for one model, Lightning's."""
    keys = {}
    for name, state in models.items():
        is_named = layout.OURS in checkpoint and isinstance(checkpoint.get(name), dict)
        if (key := name if is_named else layout.WEIGHTS) in keys or key not in checkpoint:
            raise CheckpointError(_lacks(name))
        keys[key] = state
    return keys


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
