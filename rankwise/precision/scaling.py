"""Dynamic loss scaling for float16."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


def make_grad_scaler(device: torch.device, **options: Any) -> torch.amp.GradScaler:
    """Its constructor asks whether CUDA is available. Asked of the driver, that fixes GPU order and breaks forks."""
    if device.type != "cuda" or _ASK_NVML in os.environ:
        return torch.amp.GradScaler(device.type, **options)
    os.environ[_ASK_NVML] = "1"
    try:
        return torch.amp.GradScaler(device.type, **options)
    finally:
        del os.environ[_ASK_NVML]


class LossScaler:
    """torch's ``GradScaler``, with the scale held still from a backward pass until the next one.

    Updating it after each optimizer's step would unscale a second optimizer's gradients by the wrong factor.
    """

    def __init__(self, scaler: torch.amp.GradScaler) -> None:
        self.scaler = scaler
        self._stepped = False
        self._unscaled: set[int] = set()

    def scale(self, loss: Tensor) -> Tensor:
        self.update()
        return self.scaler.scale(loss)

    def unscale(self, optimizer: Optimizer) -> None:
        # A skipped batch has no gradients and no step, and GradScaler would refuse this call or the next.
        if has_gradients(optimizer):
            self.scaler.unscale_(optimizer)
            self._unscaled.add(id(optimizer))

    def step(self, optimizer: Optimizer, **kwargs: Any) -> None:
        """Step, unless the gradients overflowed or there never were any."""
        # Gradients that a hook dropped after unscaling, or that other ranks own, still count towards the scale.
        if id(optimizer) in self._unscaled or has_gradients(optimizer):
            self._unscaled.discard(id(optimizer))
            self.scaler.step(optimizer, **kwargs)
            self._stepped = True

    def update(self) -> None:
        if self._stepped:
            self._stepped = False
            self.scaler.update()

    def state_dict(self) -> dict[str, Any]:
        """``GradScaler``'s own layout, which every engine reads and writes."""
        self.update()
        return self.scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state)


def has_gradients(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for group in optimizer.param_groups for parameter in group["params"])
