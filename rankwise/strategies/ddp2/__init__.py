"""One batch a node, split over the node's devices."""

from rankwise.strategies.ddp2.strategy import DDP2, DP

__all__ = ["DDP2", "DP"]
