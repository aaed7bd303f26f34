"""``strategy.save_pretrained``: the model's own method on rank zero, with each weight gathered when it is first used.

So the library that the model comes from decides on names, ties and files, and an adapter's base is never gathered.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.checkpoints import drafts
from rankwise.checkpoints.deferred import Deferred
from rankwise.checkpoints.failures import reported
from rankwise.checkpoints.files import Location, PathLike
from rankwise.checkpoints.scratch import Scratch
from rankwise.checkpoints.state import PartitionedState, TrainingState
from rankwise.context import RankContext
from rankwise.errors import CheckpointError, ConfigurationError

_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def find_model(roots: Sequence[nn.Module]) -> nn.Module:
    """The one outermost module that ``from_pretrained`` can load or else, beside frozen ones, the one in training."""
    found = {module: name for root in roots for name, module in _loadable(root, type(root).__name__)}
    trained = [module for module in found if any(each.requires_grad for each in module.parameters())]
    if len(found) == 1 or len(trained) == 1:
        return next(iter(trained or found))
    if found:
        raise ConfigurationError(
            f"save_pretrained() writes one model, and found {', '.join(found.values())}. "
            "Name the one to write, as in strategy.save_pretrained(path, self.student)."
        )
    searched = " or ".join(type(root).__name__ for root in roots) or "this process, which has set up no model"
    raise ConfigurationError(
        f"save_pretrained() found no module with save_pretrained and from_pretrained methods in {searched}. "
        "For other models, save a checkpoint and run: rankwise consolidate CHECKPOINT model.safetensors"
    )


def _loadable(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    if hasattr(type(module), "save_pretrained") and hasattr(type(module), "from_pretrained"):
        yield name, module
    else:
        for key, child in module.named_children():
            yield from _loadable(child, f"{name}.{key}")


def save(
    model: nn.Module, state: TrainingState | None, context: RankContext, path: PathLike, options: Mapping[str, Any]
) -> None:
    """Collective. ``state`` is that of the engine which holds ``model``, if one does."""
    if options.get("push_to_hub"):
        raise ConfigurationError("save_pretrained(push_to_hub=True) is not supported. Upload the folder afterwards.")
    failure = None
    with _gathered_on_use(model, state, context) if isinstance(state, PartitionedState) else nullcontext():
        try:
            if context.rank == 0:
                _write(model, Location.of(path), context, options)
        except Exception as error:  # the other ranks are waiting to be asked for a weight
            failure = error
    with reported("save", path, context.world):
        if failure is not None:
            raise failure


def _write(model: Any, target: Location, context: RankContext, options: Mapping[str, Any]) -> None:
    """Into a hidden folder first: a failure leaves an earlier export whole, and the model may be mapped from that."""
    if not target.is_local or (target.exists() and not target.is_directory()):
        raise CheckpointError("save_pretrained() writes a local folder, and that is a file or a URL. Pass a folder.")
    target.remove_abandoned_drafts(context.layout)
    draft = target / drafts.name_of(drafts.new_token(context.layout))
    draft.make_directory()
    try:
        with torch.no_grad():
            model.save_pretrained(draft.path, **options)
        written = {file.relative_to(draft.path) for file in Path(draft.path).rglob("*") if file.is_file()}
        for name in written:
            file = Path(target.path, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            if not (name.name == "README.md" and file.exists()):  # PEFT writes a blank model card
                os.replace(draft.path / name, file)
        if any(_WEIGHT_FILE.fullmatch(str(name)) for name in written):  # from_pretrained might prefer the old ones
            for stale in set(filter(_WEIGHT_FILE.fullmatch, target.names())) - set(map(str, written)):
                (target / stale).remove()
    finally:
        draft.remove()


class _Weight(Deferred):
    """Stands in a module, whose ``state_dict`` detaches every weight."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return args[0] if func is Tensor.detach else super().__torch_function__(func, types, args, kwargs)


@contextmanager
def _gathered_on_use(model: nn.Module, state: PartitionedState, context: RankContext) -> Iterator[None]:
    """On rank zero, the model is an ordinary one inside. The other ranks enter once it has left."""
    world = context.world
    state.before_whole_weights()
    own = set(state.module.parameters()).difference(state.whole_copies)
    parameters = [each for each in model.parameters() if each in own]

    def fetch(index: int) -> Tensor:
        world.broadcast(index)
        return scratch.copy(state.read_weight(parameters[index]).to(state.dtype(parameters[index])))

    with torch.inference_mode(False), torch.no_grad(), state.ordinary_modules(state.module), Scratch() as scratch:
        if world.rank != 0:
            while (index := world.broadcast(None)) is not None:
                state.read_weight(parameters[index])
            yield
            return
        with _standing_in(model, state, parameters, fetch):
            yield
        world.broadcast(None)


@contextmanager
def _standing_in(
    model: nn.Module, state: TrainingState, parameters: Sequence[Tensor], fetch: Callable[[int], Tensor]
) -> Iterator[None]:
    weights: dict[Tensor | None, Any] = {
        each: _Weight.of(str(index), state.shape(each), state.dtype(each), partial(fetch, index))
        for index, each in enumerate(parameters)
    }
    places = [
        (layer, name, each) for layer in model.modules() for name, each in layer._parameters.items() if each in weights
    ]
    for layer, name, parameter in places:
        layer._parameters[name] = weights[parameter]
    try:
        yield
    finally:
        for layer, name, parameter in places:
            layer._parameters[name] = parameter
