"""Moving a model between the host and an XLA device, which replaces every parameter by a new object."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.checkpoints.state import Moments, TrainingState
from rankwise.collectives.xla import to_host


def move(module: nn.Module, device: torch.device, optimizers: Sequence[Optimizer] = ()) -> None:
    """Like ``module.to``, but tied tensors stay tied, and ``optimizers`` follow their parameters."""
    before = [
        (owner, name, tensor)
        for owner in module.modules()
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items())
        if tensor is not None
    ]
    module.to(device)
    moved: dict[int, Tensor] = {}
    for owner, name, old in before:
        new = moved.setdefault(id(old), getattr(owner, name))
        if new is not old:
            vars(new).update(vars(old))  # libraries leave marks on parameters, such as "no weight decay"
            setattr(owner, name, new)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [moved.get(id(parameter), parameter) for parameter in group["params"]]
        for parameter in list(optimizer.state):
            optimizer.state[moved.get(id(parameter), parameter)] = to_host(optimizer.state.pop(parameter))


class HostState(TrainingState):
    """Hands out CPU tensors, so that checkpoints load without torch-xla."""

    def read_weight(self, parameter: Tensor) -> Tensor:
        return to_host(parameter.detach())

    def read_moments(self, optimizer: Optimizer, parameter: Tensor) -> Moments:
        return to_host(super().read_moments(optimizer, parameter))

    def weights(self, *, keep: bool = True) -> dict[str, Any]:
        weights, entries = super().weights(keep=keep), self.entries()
        parameters = {id(parameter): self.read_weight(parameter) for parameter in self.module.parameters()}
        for name, value in weights.items():
            identity = id(entries.get(name))  # tied weights share one copy
            weights[name] = parameters[identity] if identity in parameters else to_host(value)
        return weights

    def optimizer_state(self, optimizer: Optimizer, *, keep: bool = True) -> dict[str, Any]:
        return to_host(super().optimizer_state(optimizer, keep=keep))
