"""torch's DistributedDataParallel."""

from rankwise.strategies.ddp.strategy import DDP

__all__ = ["DDP"]
