"""torch's ``fully_shard``."""

from rankwise.strategies.fsdp.strategy import FSDP

__all__ = ["FSDP"]
