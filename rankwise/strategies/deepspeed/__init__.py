"""DeepSpeed's ZeRO stages."""

from rankwise.strategies.deepspeed.strategy import DeepSpeed

__all__ = ["DeepSpeed"]
