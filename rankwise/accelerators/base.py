"""The interface of an accelerator."""

from abc import ABC, abstractmethod
from typing import ClassVar, Protocol

import torch

from rankwise.errors import ConfigurationError
from rankwise.options import Options


class DevicePlan(Protocol):
    """The part of a ``Plan`` that concerns an accelerator."""

    @property
    def options(self) -> Options: ...
    @property
    def devices(self) -> tuple[int, ...]: ...
    @property
    def world_size(self) -> int: ...
    @property
    def precision(self) -> str: ...
    @property
    def compute_dtype(self) -> torch.dtype | None: ...


class Accelerator(ABC):
    """One kind of device."""

    name: ClassVar[str]
    backend: ClassVar[str] = "gloo"
    """The torch.distributed back end for its tensors."""
    virtual: ClassVar[bool] = False
    """True where ranks share the hardware, so that there can be more of them than ``count()``."""
    auto_strategies: ClassVar[tuple[str, str]] = ("single_device", "ddp")
    """What ``strategy="auto"`` means for one rank, and for several."""
    absent_hint: ClassVar[str] = "Pass accelerator='cpu' to run without it."

    @abstractmethod
    def count(self) -> int:
        """How many devices this process sees. Must not initialise them: the process may still fork."""

    @abstractmethod
    def device(self, index: int) -> torch.device:
        """The torch device for an index of the plan. Must not initialise it."""

    def check(self, plan: DevicePlan) -> None:
        """Raise ``ConfigurationError`` for a plan that these devices cannot run."""
        if plan.options.gpu_memory_limit is not None:
            raise ConfigurationError(
                f"gpu_memory_limit={plan.options.gpu_memory_limit} has no meaning on accelerator={self.name!r}. "
                "Drop it, or run on a GPU."
            )

    def hardware_id(self, index: int) -> str | None:
        """Names the physical device, whichever devices a process is shown. None if unknown. Called in ranks only."""
        return None

    def activate(self, plan: DevicePlan, index: int) -> torch.device:
        """Make the device this rank's own, before anything is allocated."""
        return self.device(index)
