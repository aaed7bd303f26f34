"""The bridge to PyTorch Lightning: the only code that imports it."""

from rankwise.lightning.registration import register, unregister

__all__ = ["register", "unregister"]
