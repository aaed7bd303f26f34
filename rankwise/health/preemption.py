"""Stopping at a step boundary when the job is told to."""

from collections.abc import Iterator
from contextlib import contextmanager

from rankwise.health.control import Control
from rankwise.plan import Plan


@contextmanager
def preemptible(control: Control, plan: Plan) -> Iterator[None]:
    """Entered on every rank around the user's work, once the ranks have joined."""
    yield
