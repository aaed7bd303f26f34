"""The model that a plain loop holds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from rankwise.strategies.engine import Engine


class ModelHandle(nn.Module):
    """Stands for the user's module, and sends its ``forward`` and its own methods through the engine.

    ``state_dict`` and ``load_state_dict`` use whole tensors under the module's own names, on all ranks at once.
    Pickling or copying a handle gives the module itself.
    """

    module: nn.Module

    def __init__(self, module: nn.Module, strategy: Engine) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        self._strategy = strategy

    @property
    def _live(self) -> bool:
        return self._strategy.attached and self._strategy.module is self.module

    @property
    def _is_held(self) -> bool:
        return self._live and self.module not in self._strategy.shown_whole

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.module, *args, **kwargs)

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._live:
            return function(*args, **kwargs)
        if self.module in self._strategy.shown_whole:  # needs no other rank
            with self._strategy.precision.computing(self._strategy.device):
                return function(*args, **kwargs)
        return self._strategy.forward(function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
        value = getattr(self.module, name)
        return partial(self._run, value) if inspect.ismethod(value) and value.__self__ is self.module else value

    def __setattr__(self, name: str, value: Any) -> None:
        if "_strategy" in vars(self) and name not in vars(self):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_buffers(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_held and not args and not kwargs:
            return self._strategy.state.weights()
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if self._is_held and self._strategy.needs.partitions_state:
            return self._strategy.state.load_weights(state_dict, strict=strict)
        return self.module.load_state_dict(state_dict, strict=strict, assign=assign)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _itself, (self.module,)


def _itself(module: nn.Module) -> nn.Module:
    return module
