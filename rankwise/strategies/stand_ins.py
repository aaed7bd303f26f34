"""References to partitioned weights that user code leaves in a state dict or in a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, cast

from torch import Tensor

from rankwise.checkpoints import layout
from rankwise.checkpoints.deferred import Deferred, rewrite
from rankwise.checkpoints.scratch import Scratch
from rankwise.checkpoints.state import PartitionedState, TrainingState
from rankwise.collectives import Collective
from rankwise.containers import copy_to_cpu
from rankwise.errors import ConfigurationError

USE_WHOLE_WEIGHTS = (
    "To read or change whole weights, do so on every rank inside `with strategy.whole_weights():` "
    "(in a LightningModule, self.trainer.strategy.whole_weights())."
)


class StandIn(Deferred):
    """Has the shape and dtype of a parameter that this rank holds only a part of. Any use of its values is an error."""

    parameter: Tensor


def stand_in(parameter: Tensor, shape: Sequence[int], problem: str) -> StandIn:
    """``problem`` is the error's first sentence."""

    def refuse() -> NoReturn:
        raise ConfigurationError(f"{problem} {USE_WHOLE_WEIGHTS}")

    made = cast(StandIn, StandIn.of("", shape, parameter.dtype, refuse))
    made.parameter = parameter
    return made


def put_whole_weights(checkpoint: dict[str, Any], state: TrainingState, collective: Collective) -> None:
    """Collective. Where a hook has put parameters, their ``.data`` or stand-ins in ``checkpoint``, put whole weights.

    Rank zero's checkpoint is the one that is saved, so it alone decides, and it alone changes.
    """
    if not isinstance(state, PartitionedState):
        return
    _gather_copies_of_shards(checkpoint.get(layout.WEIGHTS), collective)
    parameters = list(state.module.parameters())
    indices = {_memory(parameter): index for index, parameter in enumerate(parameters)}
    found: dict[int, int] = {}

    def find(_: str, leaf: object) -> Any:
        tensor = leaf.parameter if isinstance(leaf, StandIn) else leaf
        if isinstance(tensor, Tensor) and not isinstance(tensor, Deferred) and _memory(tensor) in indices:
            found[id(leaf)] = indices[_memory(tensor)]
        return leaf

    is_writer = collective.rank == 0
    if is_writer:
        rewrite(find, checkpoint)
    wholes = {}
    with Scratch() as scratch:
        for index in collective.broadcast(sorted(set(found.values()))):
            whole = state.read_weight(parameters[index])
            wholes[index] = scratch.copy(whole) if is_writer else None
    if found:
        checkpoint.update(rewrite(lambda _, leaf: wholes[found[id(leaf)]] if id(leaf) in found else leaf, checkpoint))


def _gather_copies_of_shards(weights: object, collective: Collective) -> None:
    """Copies of FSDP's shards, such as ``p.detach().cpu()``, can be gathered if every rank's hook has made them."""
    entries = weights if isinstance(weights, dict) else {}
    spread = {name for name, each in entries.items() if hasattr(type(each), "full_tensor")}
    for name in sorted(spread.intersection(*collective.gather_objects(spread))):
        whole = entries[name].detach().to(collective.device).full_tensor()
        if collective.rank == 0:
            entries[name] = copy_to_cpu(whole)


def _memory(tensor: Tensor) -> object:
    """The same for a parameter and its ``.data``, whether that is a plain tensor or a ``DTensor``."""
    local = getattr(tensor, "_local_tensor", tensor)
    if type(local).__torch_dispatch__ is not Tensor.__torch_dispatch__ or local.is_sparse or not local.numel():
        return id(tensor)
    return local.device, local.data_ptr(), local.dtype, local.shape, local.stride()
