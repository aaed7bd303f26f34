"""The modules' own ``state_dict`` and ``load_state_dict``, while they hold shards or 16-bit copies."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from rankwise.rank_zero import rank_zero_warn
from rankwise.strategies.deepspeed.building import is_sharded, is_whole, whole_shape
from rankwise.strategies.deepspeed.weights import Weights
from rankwise.strategies.stand_ins import USE_WHOLE_WEIGHTS, StandIn, stand_in


class StateDicts:
    """Neither method communicates, because code often calls ``state_dict`` on rank zero alone."""

    def __init__(self, module: nn.Module, weights: Weights) -> None:
        self._weights = weights
        self._lists_parameters = self._has_warned = False
        for layer in module.modules():
            if any(is_sharded(each) or weights.is_rounded(each) for each in layer.parameters(recurse=False)):
                layer.register_state_dict_post_hook(_Hook(self, "_after_saving"))
                layer.register_load_state_dict_pre_hook(_Hook(self, "_before_loading"))

    def listing_parameters(self) -> AbstractContextManager[object]:
        """Inside, ``state_dict`` gives the parameters themselves."""
        return patch.object(self, "_lists_parameters", True)

    def _after_saving(self, layer: nn.Module, entries: dict[str, Any], prefix: str, *_: Any) -> None:
        for key, parameter in self._own(layer, entries, prefix):
            if self._lists_parameters:
                entries[key] = parameter
            elif is_sharded(parameter) and not (is_whole(parameter) and vars(parameter)["ds_persist"]):
                problem = f"state_dict() has no values for {key}, which ZeRO stage 3 has sharded over the ranks."
                entries[key] = stand_in(parameter, whole_shape(parameter), problem)
            elif self._weights.is_rounded(parameter):
                self.warn_of_rounding("state_dict()")

    def _before_loading(self, layer: nn.Module, entries: dict[str, Any], prefix: str, *_: Any) -> None:
        for key, parameter in self._own(layer, entries, prefix):
            value = entries[key]
            if isinstance(value, StandIn) and self._weights.holds(value.parameter):  # another part of this model
                value = self._weights.read(value.parameter)
            if isinstance(value, Tensor) and value.shape == whole_shape(parameter):
                self._weights.write(parameter, value.detach())
                entries[key] = parameter  # which leaves torch nothing to do, with assign=True either

    def _own(self, layer: nn.Module, entries: dict[str, Any], prefix: str) -> list[tuple[str, Tensor]]:
        named = layer.named_parameters(recurse=False, remove_duplicate=False)
        return [(prefix + name, each) for name, each in named if prefix + name in entries and self._weights.holds(each)]

    def warn_of_rounding(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            rank_zero_warn(
                f"{what} gives the 16-bit weights that DeepSpeed computes with, not the float32 ones that it trains. "
                f"{USE_WHOLE_WEIGHTS}"
            )


class _Hook:
    """A copy of it, in a copy of the module, does nothing."""

    def __init__(self, owner: StateDicts | None, method: str) -> None:
        self._owner, self._method = owner, method

    def __call__(self, *args: Any) -> None:
        if self._owner is not None:
            getattr(self._owner, self._method)(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._owner is not None:
            self._owner.warn_of_rounding("Copying or pickling a module")
        return _Hook, (None, self._method)
