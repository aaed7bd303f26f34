"""torch's ``fully_shard``, and tensor parallelism on ``DTensor``."""

from rankwise.strategies.fsdp.model_parallel import ModelParallel
from rankwise.strategies.fsdp.strategy import FSDP

__all__ = ["FSDP", "ModelParallel"]
