"""TPU chips and XLA's CPU devices."""

import torch

from rankwise.accelerators.base import Accelerator


class XLA(Accelerator):
    name = "xla"
    auto_strategies = ("single_xla", "tpu_spawn")

    def count(self) -> int:
        return 0

    def device(self, index: int) -> torch.device:
        return torch.device("xla", index)


class TPU(XLA):
    name = "tpu"
