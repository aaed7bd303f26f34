"""What the engine adds to the user's modules, so that it can be taken off again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from rankwise.strategies.deepspeed.compat import ON_MODULES

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks")


class ModuleChanges:
    """Make it before the engine starts, and call ``record`` afterwards."""

    def __init__(self, module: nn.Module) -> None:
        self._before = {layer: (set(vars(layer)), _hooks_of(layer)) for layer in module.modules()}
        self._added: dict[nn.Module, tuple[set[str], set[tuple[str, int]]]] = {}

    def record(self) -> None:
        for layer, (attributes, hooks) in self._before.items():
            self._added[layer] = (vars(layer).keys() - attributes) | ON_MODULES, _hooks_of(layer) - hooks

    def unhook_layers_without_parameters(self) -> None:
        """Stage 3 traces every call, so a metric or an activation that ranks call unequally often would stop it."""
        for layer, (_, hooks) in self._added.items():
            if next(layer.parameters(), None) is None and not getattr(layer, "_external_params", None):
                for kind, key in hooks:
                    vars(layer)[kind].pop(key, None)

    def undo(self) -> None:
        from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict

        for layer, (attributes, hooks) in self._added.items():
            own = vars(layer)
            for kind, key in hooks:
                own[kind].pop(key, None)
            for name in attributes:
                own.pop(name, None)
            if isinstance(own["_parameters"], ZeROOrderedDict):
                own["_parameters"] = dict(own["_parameters"].items())

    @contextmanager
    def set_aside(self, module: nn.Module) -> Iterator[None]:
        """Inside, ``module`` and its layers are as the user made them."""
        kept: list[tuple[nn.Module, dict[str, Any], dict[str, dict[int, Any]]]] = []
        for layer in filter(self._added.__contains__, module.modules()):
            own, (attributes, hooks) = vars(layer), self._added[layer]
            taken = {name: own.pop(name) for name in (*attributes, "_parameters") if name in own}
            own["_parameters"] = dict(taken["_parameters"].items())
            kept.append((layer, taken, {kind: dict(own[kind]) for kind in _HOOKS}))
            for kind, key in hooks:
                own[kind].pop(key, None)
        try:
            yield
        finally:
            for layer, taken, earlier in kept:
                own, ours = vars(layer), self._added[layer][1]
                taken["_parameters"].update(own["_parameters"].items())
                own.update(taken)
                for kind, hooks_before in earlier.items():  # in their old order, with what the user changed meanwhile
                    now = dict(own[kind])
                    own[kind].clear()
                    own[kind].update({k: hook for k, hook in hooks_before.items() if k in now or (kind, k) in ours})
                    own[kind].update(now)


def _hooks_of(layer: nn.Module) -> set[tuple[str, int]]:
    return {(kind, key) for kind in _HOOKS for key in vars(layer)[kind]}
