"""FairScale's OSS and ShardedDataParallel."""

from rankwise.strategies.fairscale.strategy import FairScale

__all__ = ["FairScale"]
