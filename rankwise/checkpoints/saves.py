"""The save that a strategy still has under way."""

from __future__ import annotations

from typing import Any, Protocol
from weakref import WeakKeyDictionary


class Save(Protocol):
    path: Any

    def then_remove(self, path: Any) -> None:
        """Delete an older checkpoint, but only once this one is whole."""

    def wait(self) -> None:
        """Collective: return once the checkpoint is in storage, or raise on every rank."""

    def abandon(self) -> None:
        """The job is failing: give the save its chance, without communicating or raising."""


# Not on the strategy, which gets pickled and copied.
under_way: WeakKeyDictionary[Any, Save] = WeakKeyDictionary()


def wait_for_saves(strategy: Any) -> None:
    """Return once every checkpoint saved so far is in storage. Call it on every rank.

    ``strategy`` is a rankwise strategy or ``trainer.strategy``. A save that failed raises ``CheckpointError``.
    """
    finish_saves(getattr(strategy, "core", strategy), failed=False)


def finish_saves(strategy: Any, *, failed: bool) -> None:
    if (save := under_way.pop(strategy, None)) is None:
        return
    if failed:
        save.abandon()
    else:
        save.wait()
