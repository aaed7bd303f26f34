"""The GPU of an Apple silicon Mac."""

import torch

from rankwise.accelerators.base import Accelerator, DevicePlan
from rankwise.errors import ConfigurationError


class MPS(Accelerator):
    name = "mps"
    absent_hint = "It needs an Apple silicon Mac. Pass accelerator='cpu' here."

    def count(self) -> int:
        return int(torch.backends.mps.is_available())

    def device(self, index: int) -> torch.device:
        return torch.device("mps", index)

    def check(self, plan: DevicePlan) -> None:
        if plan.compute_dtype is torch.float64:
            raise ConfigurationError(
                f"precision={plan.precision!r} needs float64, which accelerator='mps' lacks. "
                "Use precision='32-true', or accelerator='cpu'."
            )

    def activate(self, plan: DevicePlan, index: int) -> torch.device:
        if plan.options.gpu_memory_limit is not None:
            torch.mps.set_per_process_memory_fraction(float(plan.options.gpu_memory_limit))
        return self.device(index)
