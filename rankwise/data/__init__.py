"""Splitting loaders over ranks."""

from rankwise.data.feed import Feed

__all__ = ["Feed"]
