"""Data parallelism over Horovod."""

from rankwise.strategies.horovod.strategy import Horovod

__all__ = ["Horovod"]
