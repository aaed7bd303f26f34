"""What ``training_step`` returns, on its way to backward."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from rankwise.context import RankContext
from rankwise.errors import ConfigurationError
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import Trainer


class ReturnedLoss:
    """Lightning passes only the loss on to backward, and refuses a None on several ranks. This keeps the rest."""

    def __init__(self) -> None:
        self.mean_over: object = None
        self.is_skipped = False
        """The step returned no loss. A stand-in takes this rank through backward, where the others wait for it."""

    def note(self, outputs: Any, context: RankContext, stand_in: Callable[[], Tensor | None]) -> Any:
        """The outputs for Lightning."""
        self.mean_over = outputs.get("mean_over") if isinstance(outputs, Mapping) else None
        if self.mean_over is not None and "loss" in outputs and outputs["loss"] is None:
            outputs = None
        self.is_skipped = outputs is None
        if not self.is_skipped or context.world_size == 1:
            return outputs
        self.mean_over = 0
        loss = stand_in()
        return torch.zeros((), device=context.device) if loss is None else loss

    def around_batch(self, stock: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
        try:
            outputs = stock(*args)
            return {} if self.is_skipped else outputs
        finally:
            self.mean_over, self.is_skipped = None, False


def install(trainer: Trainer, patches: Patches) -> None:
    returned: ReturnedLoss = cast(Any, trainer.strategy).returned_loss
    patches.around(trainer.fit_loop.epoch_loop.automatic_optimization, "run", returned.around_batch)


def refuse_returned_count(outputs: object) -> None:
    if isinstance(outputs, Mapping) and "mean_over" in outputs:
        raise ConfigurationError(
            "training_step returned mean_over, but under manual optimization backward has run by then. "
            "Pass it as self.manual_backward(loss, mean_over=n) instead."
        )
