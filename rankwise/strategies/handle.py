"""The model that a plain loop holds."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, SupportsIndex

import torch
from torch import nn

from rankwise.checkpoints.state import TrainingState
from rankwise.containers import tensors_in
from rankwise.strategies.host import ModelHost
from rankwise.strategies.models import HeldModel


class ModelHandle(nn.Module):
    """Stands for the user's module, and sends its ``forward`` and its own methods through the engine.

    ``state_dict`` and ``load_state_dict`` use whole tensors under the module's own names, on all ranks at once.
    Pickling a handle gives the module itself, and ``copy.deepcopy`` an ordinary copy of it, with whole weights.
    """

    module: nn.Module

    def __init__(self, model: HeldModel, strategy: ModelHost) -> None:
        super().__init__()
        self.module = model.module
        self.training = model.module.training
        self._model = model
        self._strategy = strategy

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.module, *args, **kwargs)

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        strategy, model = self._strategy, self._model
        if model not in strategy.models.held:
            if strategy.attached and any(each.is_cuda for each in tensors_in((args, kwargs))):
                self.module.to(strategy.device)  # a later setup has released it, and ZeRO does that onto the CPU
            return function(*args, **kwargs)
        if model is not strategy.models.current:
            with strategy.models.using(model):
                return self._run(function, *args, **kwargs)
        if self.module in strategy.shown_whole:  # needs no other rank
            with strategy.precision.computing(strategy.device):
                return function(*args, **kwargs)
        if torch.is_grad_enabled():
            model.was_called = True
            if not torch.compiler.is_compiling():
                for optimizer in strategy.optimizers:
                    strategy.checks.adopt_parameters(optimizer)
        return strategy.forward(function, *args, **kwargs)

    def _engine_state(self) -> TrainingState | None:
        """None while the module is an ordinary one."""
        strategy = self._strategy
        if self._model not in strategy.models.held:
            return None
        with strategy.models.using(self._model):
            return None if self.module in strategy.shown_whole else strategy.state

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

    def __getitem__(self, key: object) -> Any:
        return self.module[key]  # type: ignore[index]

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_modules(*args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_buffers(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if not args and not kwargs and (state := self._engine_state()) is not None:
            return state.weights()
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if self._strategy.needs.partitions_state and (state := self._engine_state()) is not None:
            return state.load_weights(state_dict, strict=strict)
        return self.module.load_state_dict(state_dict, strict=strict, assign=assign)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        is_sharded = self._strategy.needs.forward_communicates and self._engine_state() is not None
        with self._strategy.whole_weights(self.module) if is_sharded else nullcontext():
            return copy.deepcopy(self.module, memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _itself, (self.module,)


def _itself(module: nn.Module) -> nn.Module:
    return module
