"""The process-wide settings that a spawned rank takes over from its caller."""

from __future__ import annotations

import os
import random
import sys
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, kw_only=True)
class Inheritance:
    env: dict[str, str]
    python_random: Any
    torch_random: bytes
    numpy_random: Any
    default_dtype: torch.dtype
    deterministic: bool
    deterministic_warns: bool
    cudnn_benchmark: bool

    @classmethod
    def capture(cls) -> Inheritance:
        numpy = sys.modules.get("numpy")
        return cls(
            env=dict(os.environ),
            python_random=random.getstate(),
            torch_random=bytes(torch.get_rng_state().tolist()),
            numpy_random=numpy.random.get_state() if numpy else None,
            default_dtype=torch.get_default_dtype(),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            deterministic_warns=torch.is_deterministic_algorithms_warn_only_enabled(),
            cudnn_benchmark=torch.backends.cudnn.benchmark,
        )

    def restore(self) -> None:
        os.environ.clear()
        os.environ.update(self.env)
        random.setstate(self.python_random)
        torch.set_rng_state(torch.tensor(list(self.torch_random), dtype=torch.uint8))
        if self.numpy_random is not None:
            import numpy

            numpy.random.set_state(self.numpy_random)
        torch.set_default_dtype(self.default_dtype)
        if self.deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self.deterministic_warns)
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
