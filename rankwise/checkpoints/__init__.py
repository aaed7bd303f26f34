"""Training state in one form for every engine, and the files that hold it."""

from rankwise.checkpoints.saves import wait_for_saves

__all__ = ["wait_for_saves"]
