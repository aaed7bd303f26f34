"""ZeRO's state, in the layout of one plain process."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.checkpoints.state import Moments, PartitionedState
from rankwise.strategies.deepspeed.building import whole_shape
from rankwise.strategies.deepspeed.compat import users_attributes
from rankwise.strategies.deepspeed.gradients import ZeroGradients
from rankwise.strategies.deepspeed.module_changes import ModuleChanges
from rankwise.strategies.deepspeed.proxy_optimizer import ProxyOptimizer
from rankwise.strategies.deepspeed.state_dicts import StateDicts
from rankwise.strategies.deepspeed.weights import Weights, held_part


class ZeroState(PartitionedState):
    """Given only ``proxy``, the weights are whole again, and only the optimizer's state is partitioned."""

    def __init__(
        self,
        module: nn.Module,
        proxy: ProxyOptimizer | None,
        weights: Weights | None = None,
        gradients: ZeroGradients | None = None,
        changes: ModuleChanges | None = None,
    ) -> None:
        super().__init__(module, [] if proxy is None else [proxy.optimizer])
        self._proxy, self._weights, self._gradients, self._changes = proxy, weights, gradients, changes
        self._state_dicts = None if weights is None else StateDicts(module, weights)
        self._hooks = []
        for optimizer in self.optimizers:  # its own methods would otherwise silently save and load nothing
            self._hooks.append(optimizer.register_state_dict_post_hook(lambda own, _: self.optimizer_state(own)))
            self._hooks.append(optimizer.register_load_state_dict_pre_hook(self._load_in_shards))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _load_in_shards(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        self.load_optimizer_state(self.optimizers[0], saved)
        return saved | {"state": {}}

    def load_optimizer_state(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
        if self._proxy is not None:
            self._proxy.forget_moments()  # a parameter that had none when it was saved starts afresh
        super().load_optimizer_state(optimizer, saved)

    def shape(self, parameter: Tensor) -> torch.Size:
        return whole_shape(parameter)

    def dtype(self, parameter: Tensor) -> torch.dtype:
        return parameter.dtype if self._weights is None else self._weights.users_dtype(parameter)

    def read_weight(self, parameter: Tensor) -> Tensor:
        return super().read_weight(parameter) if self._weights is None else self._weights.read(parameter)

    def held_weight(self, parameter: Tensor) -> Tensor | None:
        return held_part(parameter)

    def entries(self) -> dict[str, Any]:
        with nullcontext() if self._state_dicts is None else self._state_dicts.listing_parameters():
            return super().entries()

    def ordinary_modules(self, module: nn.Module) -> AbstractContextManager[None]:
        return nullcontext() if self._changes is None else self._changes.set_aside(module)

    def whole_copy(self, parameter: Tensor, device: torch.device) -> nn.Parameter:
        whole = self.read_weight(parameter).to(device, self.dtype(parameter), copy=True)
        copy = nn.Parameter(whole, parameter.requires_grad)
        vars(copy).update(users_attributes(parameter))
        return copy

    def write_weight(self, parameter: Tensor, value: Tensor) -> None:
        if self._weights is None:
            super().write_weight(parameter, value)
        else:
            self._weights.write(parameter, value)

    def read_moments(self, optimizer: Optimizer, parameter: Tensor) -> Moments:
        if self._proxy is not None and self._proxy.holds(parameter):
            return self._proxy.read_moments(parameter)
        return super().read_moments(optimizer, parameter)

    def write_moments(self, optimizer: Optimizer, parameter: Tensor, moments: Moments) -> None:
        if self._proxy is not None and self._proxy.holds(parameter):
            self._proxy.write_moments(parameter, moments)
        else:  # frozen for now: whole, and not rounded to the dtype that it computes in
            optimizer.state[parameter] = dict(moments)

    def read_gradient(self, parameter: Tensor) -> Tensor | None:
        return None if self._gradients is None else self._gradients.read(parameter)

    def write_gradient(self, parameter: Tensor, value: Tensor | None) -> None:
        if self._gradients is not None:
            self._gradients.write(parameter, value)
