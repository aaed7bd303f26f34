"""A job's memory, known before it runs: ``rankwise.estimate``, the command of that name, and ``auto_fit``.

The user's own loop takes one step on weights that have no memory. That gives a trace of when each tensor lives and each
weight is used, and a short model of each engine turns the trace into a peak.
"""

from rankwise.estimation.factories import estimate

__all__ = ["estimate"]
