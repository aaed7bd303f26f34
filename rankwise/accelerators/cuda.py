"""NVIDIA and AMD GPUs."""

import os

import torch

from rankwise.accelerators.base import Accelerator, DevicePlan
from rankwise.errors import ConfigurationError


class CUDA(Accelerator):
    name = "cuda"
    backend = "nccl"
    absent_hint = "Check nvidia-smi, CUDA_VISIBLE_DEVICES and that torch is a CUDA build, or pass accelerator='cpu'."

    def count(self) -> int:
        return torch.cuda.device_count()  # asks NVML, which honours CUDA_VISIBLE_DEVICES and leaves fork usable

    def device(self, index: int) -> torch.device:
        return torch.device("cuda", index)

    def check(self, plan: DevicePlan) -> None:
        """Every precision and option can be planned; bfloat16 support shows only once the device is open."""

    def hardware_id(self, index: int) -> str | None:
        _order_devices()
        return str(getattr(torch.cuda.get_device_properties(index), "uuid", "")) or None

    def memory(self, index: int) -> int:
        """In bytes. This initialises CUDA, but opens no context."""
        _order_devices()
        return int(torch.cuda.get_device_properties(index).total_memory)

    def activate(self, plan: DevicePlan, index: int) -> torch.device:
        _order_devices()
        torch.cuda.set_device(index)
        if plan.options.gpu_memory_limit is not None:
            torch.cuda.set_per_process_memory_fraction(float(plan.options.gpu_memory_limit), index)
        if plan.compute_dtype is torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
            raise ConfigurationError(
                f"precision={plan.precision!r} needs bfloat16, which {torch.cuda.get_device_name(index)} lacks. "
                "Use precision='16-mixed'."
            )
        return self.device(index)


def _order_devices() -> None:
    if not torch.cuda.is_initialized():
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # so that indices are nvidia-smi's
