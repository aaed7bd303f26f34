"""``Trainer(strategy="skip_spikes")``: one bad batch no longer wrecks a week-long run."""

import math
import statistics
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

import rankwise
from rankwise.strategies import DDP, Needs


class SkipSpikes(DDP):
    """DDP that skips an update whose gradient norm is not finite, or far above the recent median."""

    # Not 16-mixed: its loss scaler must see the overflows, and skips those steps itself.
    needs = Needs(distributed_type="ddp", precisions=("32-true", "64-true", "bf16-mixed", "bf16-true"))

    def __init__(self, *, factor: float = 10.0, window: int = 50, **options: Any) -> None:
        super().__init__(**options)
        self.factor = factor
        self.recent: deque[float] = deque(maxlen=window)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        def checked() -> Any:
            loss = closure()
            # The gradients are averaged by now, so every rank decides alike without another exchange.
            gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            norm = torch.nn.utils.get_total_norm(gradients).item()
            usual = statistics.median(self.recent) if self.recent else math.inf
            if not math.isfinite(norm) or norm > self.factor * usual:
                rankwise.rank_zero_info("Skipped an update with gradient norm %.3g (usually %.3g).", norm, usual)
                optimizer.zero_grad()  # optimizers leave a parameter without a gradient alone
            if math.isfinite(norm):
                self.recent.append(norm)
            return loss

        return super().optimizer_step(optimizer, checked, **kwargs)
