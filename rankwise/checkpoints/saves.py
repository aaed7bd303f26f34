"""The save that a strategy still has under way."""

from __future__ import annotations

from typing import Protocol

from rankwise.checkpoints.files import PathLike


class Save(Protocol):
    path: PathLike

    def then_remove(self, path: PathLike) -> None:
        """Delete an older checkpoint, but only once this one is whole."""

    def wait(self) -> None:
        """Collective: return once the checkpoint is in storage, or raise on every rank."""

    def abandon(self) -> None:
        """The job is failing: give the save its chance, without communicating or raising."""


class Saves:
    under_way: Save | None = None

    def __reduce__(self) -> tuple[type[Saves], tuple[()]]:
        return Saves, ()  # a copy has no part in the save

    def finish(self, *, failed: bool = False) -> None:
        save, self.under_way = self.under_way, None
        if save is not None and failed:
            save.abandon()
        elif save is not None:
            save.wait()


def wait_for_saves(strategy: object) -> None:
    """Return once every checkpoint saved so far is in storage. Call it on every rank.

    ``strategy`` is a rankwise strategy or ``trainer.strategy``. A save that failed raises ``CheckpointError``.
    """
    getattr(getattr(strategy, "core", strategy), "saves", Saves()).finish()
