"""Finding the newest whole checkpoint that an earlier attempt of this job saved."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from rankwise.checkpoints import layout, lineage, storage
from rankwise.checkpoints.failures import DamagedCheckpointError, UnfinishedCheckpointError, reported
from rankwise.checkpoints.files import Location
from rankwise.context import RankContext
from rankwise.errors import CheckpointError
from rankwise.rank_zero import rank_zero_warn

T = TypeVar("T")


@dataclass
class Survey:
    """What the listed paths hold now. A path may still hold an old checkpoint, since a save to it can be killed."""

    own: dict[str, float] = field(default_factory=dict)
    """Those that hold a checkpoint of this job's earlier attempts, and when it was saved. Newest first."""
    unfinished: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    """The errors of those that are too damaged to say whose they are."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """The errors of those that may be whole, and the newest. Taking another could lose work."""

    @classmethod
    def of(cls, paths: Sequence[str], context: RankContext, peek: Callable[[str], object]) -> Survey:
        """On rank zero. ``paths`` come in the order of their last attempt at a save, latest first."""
        survey = cls()
        times: dict[str, float] = {}
        for path in paths:
            try:
                with reported("load", path):
                    for present in _present_as(path):
                        if (time := survey._time_if_own(present, context, peek)) is not None:
                            times[present] = time
            except CheckpointError as error:
                survey.unreadable[path] = str(error)
        survey.own = _newest_first(times)
        return survey

    def add_fallbacks(self, others: Survey, *, begun_earlier: Sequence[str]) -> None:
        """``others`` come second, unless a save that was begun earlier is newer: then the last one here was lost."""
        if not self.own:
            self.damage += others.damage
        self.unreadable |= {
            path: why for path, why in others.unreadable.items() if not self.own or path in begun_earlier
        }
        newest = max(self.own.values(), default=0.0)
        self.own |= others.own
        if any(others.own.get(path, 0.0) > newest for path in begun_earlier):
            self.own = _newest_first(self.own)

    def _time_if_own(self, path: str, context: RankContext, peek: Callable[[str], object]) -> float | None:
        try:
            with reported("load", path):
                checkpoint = peek(path)
                layout.check(checkpoint, None)
        except UnfinishedCheckpointError:
            self.unfinished.append(path)
            storage.remove_unfinished(path, context.layout)
        except DamagedCheckpointError as error:
            self.damage.append(str(error))
        else:
            if lineage.descends(context.layout, layout.entry(checkpoint, "origin")):
                return layout.time_saved(checkpoint)
            self.replaced.append(path)
        return None

    def load_newest(self, context: RankContext, load: Callable[[str], T]) -> tuple[str, T] | None:
        """Collective: ``load`` the newest that is whole. None if no save ever finished."""
        if self.unreadable:
            raise CheckpointError(next(iter(self.unreadable.values())))
        for path in self.unfinished:
            rank_zero_warn(f"The save of {path} did not finish. It is not resumed from.")
        for path in self.replaced:
            rank_zero_warn(f"This job saved {path}, but another has replaced it since. It is not resumed from.")
        damage = list(self.damage)
        for path in self.own:
            try:
                if path != next(reversed(self.own)):
                    storage.check_before_loading(path, context.world)
                loaded = load(path)
            except DamagedCheckpointError as error:
                damage.append(str(error))
                continue
            for message in damage:
                rank_zero_warn(f"{message} This job resumes from its newest whole checkpoint, {path}.")
            return path, loaded
        if damage:  # starting afresh would overwrite what may be days of work, most of it still readable
            raise DamagedCheckpointError(
                "\n".join([*damage, "This job has no whole checkpoint. To start afresh, move the damaged away."])
            )
        return None


def _newest_first(times: dict[str, float]) -> dict[str, float]:
    return dict(sorted(times.items(), key=lambda item: -item[1]))


def _present_as(path: str) -> list[str]:
    location = Location.of(path)
    asides = [path.rstrip("/") + aside.name.removeprefix(location.name) for aside in location.set_aside()]
    return [path, *asides] if location.exists() else asides
