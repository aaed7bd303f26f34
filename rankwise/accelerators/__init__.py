"""What devices exist, and which one is this rank's."""

from rankwise.accelerators.base import Accelerator

__all__ = ["Accelerator"]
