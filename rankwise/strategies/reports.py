"""What ranks tell each other before an unusual backward pass, and the mistakes in a loop that this shows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from rankwise.collectives import Collective
from rankwise.data.counts import Labels
from rankwise.data.splitting import MicroBatch
from rankwise.errors import ConfigurationError
from rankwise.strategies.weighted_mean import WeightedMean


class RankReport(NamedTuple):
    """What a rank tells the others. Numbers and flags, so that all travel as one short vector."""

    items: float
    count_is_on_gpu: float
    gave_count: float
    has_graph: float
    is_rebuilt: float
    syncing: float
    called_backward: float
    holds_gradients: float
    labels_kept: float
    labels_ignored: float

    @property
    def counts(self) -> bool:
        return bool(self.items or self.count_is_on_gpu)

    @property
    def adds_gradients(self) -> bool:
        return bool(self.has_graph and not self.is_rebuilt)


def exchange(world: Collective, own: RankReport) -> list[RankReport]:
    """Collective: each rank's report or, from a large job whose ranks differ only in counts, two that stand for all."""
    if world.is_large and (both := _summary(world, own)):
        return both
    rows = world.all_gather(torch.tensor(own, dtype=torch.float64, device="cpu"))
    return [RankReport(*row) for row in rows.tolist()]


def _summary(world: Collective, own: RankReport) -> list[RankReport]:
    """The two share the total of the items, and have the fewest and the most labels of the ranks that count."""
    flags = [float(flag) for flag in own[1:-2]]
    has_labels = own.counts and own.labels_kept >= 0
    labels = [own.labels_kept, -own.labels_kept, own.labels_ignored] if has_labels else [-1, -math.inf, 0]
    bounds = torch.tensor([*labels, *flags, *(-flag for flag in flags)], dtype=torch.float64, device="cpu")
    world.reduce_(bounds, "max")
    most, negated_fewest, ignored, *found = bounds.tolist()
    highest, lowest = found[: len(flags)], [-each for each in found[len(flags) :]]
    if highest != lowest or own.is_rebuilt:  # what follows from these names ranks
        return []
    total = torch.tensor(own.items, dtype=torch.float64, device="cpu")
    world.reduce_(total, "sum")
    half = own._replace(items=total.item() / 2, labels_ignored=ignored)
    return [half._replace(labels_kept=kept) for kept in (min(most, -negated_fewest), most)]


@dataclass(kw_only=True)
class OpenStep:
    """The backward passes since the latest optimizer step."""

    mean: WeightedMean
    counts_given: bool | None = None
    """None while every batch was skipped."""
    has_gradients: bool = False
    micro_batch: MicroBatch | None = None
    labels: Labels | None = None


def check_alike(step: OpenStep, reports: list[RankReport], counting: dict[int, RankReport]) -> None:
    given = [rank for rank, each in counting.items() if each.gave_count]
    if given and len(given) < len(counting):
        others = [rank for rank in counting if rank not in given]
        raise ConfigurationError(
            f"mean_over was given on ranks {given} and not on ranks {others}, so their losses cannot be weighed "
            "against each other. Give it with every loss, on every rank."
        )
    if counting and step.counts_given not in (None, bool(given)):
        raise ConfigurationError(
            "mean_over was given for some backward passes of this optimizer step and not for others, so their losses "
            "cannot be weighed against each other. Give it with every loss, and add up the losses of one batch first."
        )
    if len({each.syncing for each in reports}) > 1:
        early = [rank for rank, each in enumerate(reports) if each.syncing]
        raise ConfigurationError(
            f"Ranks {early} are at the last backward pass of a step while others still accumulate. With mean_over or "
            "a skipped batch, every rank must call backward equally often, and give mean_over each time: 0 for a "
            "batch that it lacks or skips."
        )


def check_boundary(step: OpenStep, micro_batch: MicroBatch, *, was_zeroed: bool) -> None:
    if was_zeroed and micro_batch.index:
        raise ConfigurationError(
            f"The gradients were zeroed between the {micro_batch.count} batches that global_batch_size puts into this "
            "step. Drop the call of zero_grad: strategy.step() zeroes them after each update."
        )
    if step.has_gradients and not (was_zeroed or micro_batch.index or micro_batch is step.micro_batch):
        raise ConfigurationError(
            "global_batch_size decides when the optimizer steps, but a new step's rows have begun while the last "
            "one's gradients are still there. Step after every batch, and drop your own accumulation. To give up a "
            "step, call optimizer.zero_grad()."
        )
