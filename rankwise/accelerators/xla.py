"""TPU chips and XLA's CPU devices. Counting them never imports torch-xla, which would ask a metadata server."""

import math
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


def _numbers(env: Mapping[str, str], name: str, *, example: str, minimum: int) -> tuple[int, ...]:
    parts = [part.strip() for part in env[name].split(",")] if env.get(name, "").strip() else []
    if not all(part.isdecimal() and int(part) >= minimum for part in parts):
        raise ConfigurationError(f"{name}={env[name]!r} is not a list of numbers such as {example}. Correct it.")
    return tuple(map(int, parts))


class TPU(Accelerator):
    name = "tpu"
    auto_strategies = ("single_xla", "tpu_spawn")
    absent_hint = "Use a TPU host with PJRT_DEVICE unset or TPU, or rehearse on the CPU with accelerator='xla'."

    def __init__(self, env: Mapping[str, str] = os.environ) -> None:
        self.platform = env.get("PJRT_DEVICE") or ("TPU" if tpu_chips(_PCI_DEVICES) else "CPU")
        self._attached = tpu_chips(_PCI_DEVICES) if self.platform == "TPU" else ()
        env = env if self._attached else {}
        self._visible = _numbers(env, "TPU_VISIBLE_CHIPS", example="0,1", minimum=0)
        self._processes = _numbers(env, "TPU_PROCESS_BOUNDS", example="1,1,1", minimum=1)
        self._chips_a_process = _numbers(env, "TPU_CHIPS_PER_PROCESS_BOUNDS", example="1,1,1", minimum=1)
        # Like torch-xla, use no more chips than the bounds have processes.
        self.chips = self._attached[: math.prod(self._processes) if self._processes else len(self._visible) or None]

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
        if math.prod(self._chips_a_process) > 1:
            raise ConfigurationError(
                f"TPU_CHIPS_PER_PROCESS_BOUNDS={_listed(self._chips_a_process)} gives a process several chips, and "
                "rankwise starts a process for each chip. Unset it, and TPU_PROCESS_BOUNDS with it."
            )
        if self.chips and plan.world_size > 1 and plan.devices != tuple(range(self.count())):
            raise ConfigurationError(
                f"devices={list(plan.devices)} are not all {self.count()} TPU devices of this host, and torch-xla runs "
                "on one or on all. Pass devices=1, or drop devices=."
            )

    def check_a_chip_each(self, devices: int) -> None:
        """Refuse variables under which the processes for ``devices`` would share a chip, or wait for absent ones."""
        if not self._visible or devices <= self.chips[0]:
            return
        if len(set(self._visible)) < len(self.chips):
            raise ConfigurationError(
                f"TPU_VISIBLE_CHIPS={_listed(self._visible)} names too few chips for {len(self.chips)} processes. "
                "Name a chip for each, or set TPU_PROCESS_BOUNDS=1,1,1 to use one chip."
            )
        if not self._processes and len(self.chips) < len(self._attached):
            raise ConfigurationError(
                f"TPU_VISIBLE_CHIPS={_listed(self._visible)} names {len(self.chips)} of {len(self._attached)} chips, "
                "and torch-xla would wait for the others. Set TPU_PROCESS_BOUNDS to their shape, or pass devices=1."
            )

    def variables_for(self, chip: int, *, alone: bool) -> dict[str, str]:
        """What gives a process the plan's ``chip``. ``alone`` says that the job has no other process."""
        own = self._visible[chip % len(self._visible)] if self._visible else chip
        return {"TPU_VISIBLE_CHIPS": str(own)} | ({"TPU_PROCESS_BOUNDS": "1,1,1"} if alone else {})


def _listed(numbers: tuple[int, ...]) -> str:
    return ",".join(map(str, numbers))


class XLA(TPU):
    """TPU chips where there are some, and otherwise as many of XLA's CPU devices as are asked for."""

    name = "xla"

    def __init__(self, env: Mapping[str, str] = os.environ) -> None:
        super().__init__(env)
        self.virtual = self.platform != "TPU"  # type: ignore[misc]
        self._cpu_devices = optional_int(env, "CPU_NUM_DEVICES", minimum=1) or 1

    def count(self) -> int:
        return self._cpu_devices if self.virtual else super().count()
