"""Dtypes, autocast and loss scaling."""

from rankwise.precision.policy import Precision

__all__ = ["Precision"]
