"""What this rank is waiting in."""

from contextlib import AbstractContextManager, nullcontext


def operation(name: str) -> AbstractContextManager[None]:
    """Mark a stretch in which this rank may wait for the others. On the hot path, so it must stay cheap."""
    return nullcontext()
