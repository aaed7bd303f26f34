"""Lightning's accelerators as ours."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from rankwise.accelerators import Accelerator
from rankwise.accelerators.base import DevicePlan
from rankwise.errors import ConfigurationError
from rankwise.lightning.internals import stock_types
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.translation.choices import Choices, shown
from rankwise.registry import ACCELERATORS

_STOCK = {"CPUAccelerator": "cpu", "CUDAAccelerator": "cuda", "MPSAccelerator": "mps", "XLAAccelerator": "tpu"}


class PluginAccelerator(Accelerator):
    """A third party's Lightning accelerator, with the devices that it picked."""

    def __init__(self, plugin: stock_types.Accelerator, devices: list[torch.device]) -> None:
        backend = dist.Backend.default_device_backend_map.get(devices[0].type, "gloo")
        vars(self).update(name=type(plugin).__name__, backend=backend)  # class attributes on other accelerators
        self._plugin = plugin
        self._devices = devices

    def count(self) -> int:
        return len(self._devices)

    def device(self, index: int) -> torch.device:
        return self._devices[index]

    def activate(self, plan: DevicePlan, index: int) -> torch.device:
        self._plugin.setup_device(self._devices[index])
        return self._devices[index]


def translate_accelerator(namespace: Namespace, choices: Choices) -> Any:
    """Put ours in place of Lightning's accelerator. Returns Lightning's, if one was given."""
    stock, given = namespace.module("accelerators"), choices.get("accelerator")
    if isinstance(given, str) and given not in ACCELERATORS and given in stock.AcceleratorRegistry:
        given = stock.AcceleratorRegistry.get(given)
    if not isinstance(given, stock.Accelerator):
        return None
    if (name := stock_name(namespace, given)) is not None:
        choices.values["accelerator"] = name
        return given
    if not given.is_available():
        raise ConfigurationError(
            f"accelerator={shown(given)} says that it is not available here. Pass accelerator='cpu' to run without it."
        )
    wanted = choices.get("devices")
    picked = given.get_parallel_devices(given.parse_devices(given.auto_device_count() if wanted is None else wanted))
    if not picked:
        raise ConfigurationError(f"accelerator={shown(given)} found no device for devices={wanted!r}. Ask for one.")
    choices.values["accelerator"] = PluginAccelerator(given, [torch.device(device) for device in picked])
    if wanted is not None:
        choices.values["devices"] = len(picked)
    return given


def set_up_device(
    namespace: Namespace, stock: stock_types.Accelerator, ours: Accelerator, device: torch.device
) -> None:
    """For a subclass of one of Lightning's accelerators that overrides ``setup_device``."""
    if not (namespace.defines(stock.setup_device) or isinstance(ours, PluginAccelerator)):
        stock.setup_device(device)


def stock_name(namespace: Namespace, accelerator: object) -> str | None:
    """Our name for one of Lightning's own accelerators, or for a subclass that picks the same devices."""
    for class_name, name in _STOCK.items():
        kind = getattr(namespace.module("accelerators"), class_name)
        if isinstance(accelerator, kind) and accelerator.get_parallel_devices is kind.get_parallel_devices:
            return name
    return None
