"""TPU chips and XLA's CPU devices. Counting them never imports torch-xla, which would ask a metadata server."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from rankwise.accelerators.base import Accelerator, DevicePlan
from rankwise.environment import optional_int
from rankwise.errors import ConfigurationError

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# By PCI device id, as in torch_xla._internal.tpu: v2 and v3, then v4, v5e, v6e and 7x, then those marked as testing.
_CORES = {"0x0027": 2, "0x005e": 1, "0x0063": 1, "0x006f": 1, "0x0076": 1, "0x0056": 1, "0x0062": 1}


@cache
def tpu_chips(pci_devices: Path) -> tuple[int, ...]:
    """The number of XLA devices on each TPU chip of this host."""
    chips = []
    for vendor in pci_devices.glob("*/vendor"):
        with suppress(OSError, KeyError):
            if vendor.read_text().strip() == _GOOGLE:
                chips.append(_CORES[vendor.with_name("device").read_text().strip()])
    return tuple(chips)


class TPU(Accelerator):
    name = "tpu"
    auto_strategies = ("single_xla", "tpu_spawn")
    absent_hint = "Use a TPU host with PJRT_DEVICE unset or TPU, or rehearse on the CPU with accelerator='xla'."

    def __init__(self, env: Mapping[str, str] = os.environ) -> None:
        self.platform = env.get("PJRT_DEVICE") or ("TPU" if tpu_chips(_PCI_DEVICES) else "CPU")
        self.chips = tpu_chips(_PCI_DEVICES) if self.platform == "TPU" else ()

    def count(self) -> int:
        return sum(self.chips)

    def device(self, index: int) -> torch.device:
        # A process owns one TPU chip, and numbers only that chip's cores.
        return torch.device("xla", index % self.chips[0] if self.chips else index)

    def check(self, plan: DevicePlan) -> None:
        super().check(plan)
        if self.platform not in ("TPU", "CPU"):
            raise ConfigurationError(
                f"PJRT_DEVICE={self.platform!r}, but accelerator={self.name!r} knows only TPU and CPU. Unset it."
            )
        if self.chips and plan.world_size > 1 and plan.devices != tuple(range(self.count())):
            raise ConfigurationError(
                f"devices={list(plan.devices)} are not all {self.count()} TPU devices of this host, and torch-xla runs "
                "on one or on all. Pass devices=1, or drop devices=."
            )


class XLA(TPU):
    """TPU chips where there are some, and otherwise as many of XLA's CPU devices as are asked for."""

    name = "xla"

    def __init__(self, env: Mapping[str, str] = os.environ) -> None:
        super().__init__(env)
        self.virtual = self.platform != "TPU"  # type: ignore[misc]
        self._cpu_devices = optional_int(env, "CPU_NUM_DEVICES", minimum=1) or 1

    def count(self) -> int:
        return self._cpu_devices if self.virtual else super().count()
