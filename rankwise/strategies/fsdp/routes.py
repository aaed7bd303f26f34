"""Ranks that call different units, or the same ones more or less often, as when their texts differ in length."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from rankwise.collectives import Collective
from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError
from rankwise.strategies.fsdp import compat
from rankwise.strategies.fsdp.root import gather
from rankwise.strategies.graph import has_backward
from rankwise.strategies.redirect import intercept

DIFFERENT_UNITS = (
    "Leave experts, heads and layers that only some ranks run out of FSDP(auto_wrap_policy=...) and pick the block "
    "around them, or use strategy='ddp_sharded'."
)
# Between nodes an exchange takes milliseconds. A model whose routes differ nearly always shows it at once.
_CHECKED_PASSES_ON_SEVERAL_NODES = 20
_NO_UNIT = -1


class _Request(NamedTuple):
    model: int
    unit: int
    has_backward: int
    depth: int
    """Of the ``generate`` calls that are open."""


class Routes:
    """Before each gather, the ranks tell each other on the host which unit they need.

    Where no backward follows, all of them take part in every rank's gather, and one that has finished goes on doing so
    until the others have. A backward pass could not be paired up like that, so there a difference is an error.
    """

    def __init__(
        self,
        names: Mapping[compat.FSDPParamGroup, str],
        collective: Collective,
        *,
        always: bool,
        one_node: bool,
        keeps_units: bool,
    ) -> None:
        self._groups, self._names = list(names), list(names.values())
        self._collective, self._always, self._one_node, self._keeps_units = collective, always, one_node, keeps_units
        self._model = collective.broadcast(id(self))
        self._is_checked = always
        self._training_passes = self._depth = 0
        self._may_be_alone = False
        for number, group in enumerate(self._groups):
            intercept(group, "pre_forward", partial(self._before_unit, number))

    def begin_pass(self) -> None:
        self._may_be_alone = self._groups[0].is_unsharded  # layers of a root that is gathered need no other rank
        self._training_passes += torch.is_grad_enabled()
        is_early = self._training_passes <= _CHECKED_PASSES_ON_SEVERAL_NODES
        self._is_checked = self._always and (self._one_node or is_early or not torch.is_grad_enabled())

    def end_pass(self) -> None:
        if not self._may_be_alone:
            self._meet(_NO_UNIT)

    @contextmanager
    def generating(self) -> Iterator[None]:
        """The ranks leave together, so that a collective may follow."""
        self._depth += 1
        try:
            yield
            self._meet(_NO_UNIT)
        finally:
            self._depth -= 1

    def _before_unit(self, number: int, stock: Callable[..., Any], *args: Any) -> Any:
        if not self._groups[number].is_unsharded:
            self._meet(number)
        return stock(*args)

    def _meet(self, unit: int) -> None:
        if not (self._is_checked or self._depth) or torch._C._current_graph_task_id() != -1:
            return
        self._may_be_alone = False
        own = _Request(self._model, unit, has_backward(), self._depth)
        while True:
            with operation("a call of an FSDP unit", sealed=True):
                agree = self._collective.is_known_equal(own)
                rows = [own] if agree else self._collective.all_gather(torch.tensor(own, device="cpu")).tolist()
            requests = [_Request(*row) for row in rows]
            if any(each.model != own.model for each in requests):
                raise ConfigurationError(
                    "The ranks are in the units of different FSDP models. Call the models in the same order and "
                    "equally often on all ranks, or hold them in one nn.Module."
                )
            if unit != _NO_UNIT and all(each.unit == unit for each in requests):
                return
            if served := sorted({each.unit for each in requests if each.unit != _NO_UNIT and not each.has_backward}):
                is_served = unit in served and not own.has_backward
                for number in served:
                    self._gather(self._groups[number], keep=is_served and number == unit)
                if is_served or (unit != _NO_UNIT and self._groups[unit].is_unsharded):
                    return
            elif deepest := max(each.depth if each.unit == _NO_UNIT else 0 for each in requests):
                if unit == _NO_UNIT and own.depth == deepest:
                    return
            elif all(each.unit == _NO_UNIT for each in requests):
                return
            else:
                raise self._different_routes(requests)

    def _gather(self, group: compat.FSDPParamGroup, *, keep: bool) -> None:
        keep |= group.is_unsharded or self._keeps_units
        group._to_sharded()
        gather([group])
        if not keep:
            group._to_sharded()

    def _different_routes(self, requests: list[_Request]) -> ConfigurationError:
        ranks = {each.unit: rank for rank, each in reversed(list(enumerate(requests)))}
        found = ", and ".join(
            f"rank {rank} " + ("has ended its forward pass" if unit == _NO_UNIT else f"calls {self._names[unit]}")
            for unit, rank in sorted(ranks.items(), key=lambda item: item[1])[:3]
        )
        return ConfigurationError(
            f"The ranks ran different FSDP units in a pass that needs gradients: {found}. {DIFFERENT_UNITS} "
            "To skip a batch, run the model on it first."
        )
