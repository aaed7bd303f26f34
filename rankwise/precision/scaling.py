"""Dynamic loss scaling for float16."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class LossScaler:
    """torch's ``GradScaler``, with the scale held still from a backward pass until the next one.

    Updating it after each optimizer's step would unscale a second optimizer's gradients by the wrong factor.
    """

    def __init__(self, scaler: torch.amp.GradScaler) -> None:
        self.scaler = scaler
        self._stepped = False

    def scale(self, loss: Tensor) -> Tensor:
        self.update()
        return self.scaler.scale(loss)

    def unscale(self, optimizer: Optimizer) -> None:
        self.scaler.unscale_(optimizer)

    def step(self, optimizer: Optimizer, **kwargs: Any) -> None:
        """Step, unless the gradients overflowed."""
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
