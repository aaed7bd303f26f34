"""One step's evidence from both runs, side by side."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeVar

from rankwise.verify.evidence import Evidence, Loss, Site

T = TypeVar("T")
_PLAIN = Loss(0.0, 1.0, False, None)  # for a loop that calls loss.backward() itself


@dataclass(frozen=True, kw_only=True)
class Step:
    own: Evidence
    ranks: list[Evidence]
    splits: int
    """How many batches the one process makes of the ranks' simultaneous ones."""
    has_batches: bool
    """They came through rankwise, and so were replayed."""

    @property
    def has_same_batches(self) -> bool:
        """False where the number of batches that a step accumulates depends on the number of ranks."""
        return len(self.own.losses) == self.splits * max(len(each.losses) for each in self.ranks)

    def counterparts(self, site: Site, call: int, kind: Callable[[Evidence], Mapping[Site, list[T]]]) -> list[T]:
        """What the ranks that had the same rows noted at a line's ``call``-th operation. Empty if one has nothing."""
        batch, ranks = self._same_rows(site)
        noted = [kind(each).get((batch, site[1]), []) for each in ranks]
        return [each[call] for each in noted] if all(call < len(each) for each in noted) else []

    def _same_rows(self, site: Site) -> tuple[int, list[Evidence]]:
        (batch, split), size = divmod(site[0], self.splits), len(self.ranks) // self.splits
        return batch, [each for each in self.ranks[split * size : (split + 1) * size] if not _is_filler(each, batch)]

    def losses_at(self, site: Site) -> list[Loss]:
        batch, ranks = self._same_rows(site)
        return [each.losses[batch] if batch < len(each.losses) else _PLAIN for each in ranks]

    def means(self) -> Iterator[tuple[Site, list[float], float]]:
        """Each mean in the loss, with its number of items on each rank and in one process."""
        for site, totals in self.own.divisors.items():
            for call, total in enumerate(totals):
                if counts := self.counterparts(site, call, lambda evidence: evidence.divisors):
                    yield site, counts, total

    def losses(self) -> tuple[float, float]:
        """The one process's, and the one that the ranks' gradients belong to."""
        return _combined([self.own]), _combined(self.ranks)

    def loss_differs(self, tolerance: float) -> bool:
        return not math.isclose(*self.losses(), rel_tol=tolerance / 100)


def _is_filler(evidence: Evidence, batch: int) -> bool:
    return any(
        loss.is_part and loss.mean_over is None and not loss.weight for loss in evidence.losses[batch : batch + 1]
    )


def _combined(ranks: list[Evidence]) -> float:
    batches = [[loss for loss in losses if loss and loss.weight] for losses in zip_longest(*(x.losses for x in ranks))]
    counted = [loss for losses in batches for loss in losses]
    return _mean(counted) if any(loss.is_part for loss in counted) else sum(map(_mean, batches))


def _mean(losses: list[Loss]) -> float:
    return sum(each.value * each.weight for each in losses) / (sum(each.weight for each in losses) or 1)
