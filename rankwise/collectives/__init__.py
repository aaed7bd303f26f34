"""Barrier, reduce, gather and broadcast, over any transport."""

from rankwise.collectives.base import Collective, SerialCollective

__all__ = ["Collective", "SerialCollective"]
