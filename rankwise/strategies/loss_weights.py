"""How much each rank's loss counts in a step, agreed among the ranks before each backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rankwise.data.counts import Count, Labels, checked_count
from rankwise.data.splitting import MicroBatch
from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError
from rankwise.strategies.engine import Engine
from rankwise.strategies.gradients import parameters_of
from rankwise.strategies.graph import may_reach_parameters, no_graph_error, parameters_reached
from rankwise.strategies.reports import OpenStep, RankReport, check_alike, check_boundary, exchange
from rankwise.strategies.weighted_mean import WeightedMean, power_of_two_near

AnyRank = Callable[[bool], bool]
"""Collective: whether any rank passes True. Each loop has an exchange a step on which that can ride."""
_LABELS_WARNING = (
    "The batches of one optimizer step hold unequal numbers of labels other than -100, and each batch's loss gets the "
    "same weight. If the loss is a mean over those labels, the update is not that of one process with the whole "
    "batch. Say what it is a mean of:\n    {line}\nwith n = (labels != -100).sum(), or (labels[:, 1:] != -100).sum() "
    "for a model that shifts its labels, as causal language models do."
)


class Weighing(NamedTuple):
    """One backward pass, as the ranks have agreed on it."""

    weight: Count
    """Of this rank's loss."""
    counts_nothing: Tensor | bool
    with_graph: Sequence[int]
    """The ranks whose loss reaches a parameter. Empty also if none of them has anything to count."""
    without_graph: Sequence[int]


class LossWeights:
    """Without ``mean_over``, ranks weigh alike, or by their rows where those differ, and micro-batches add up."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._step: OpenStep | None = None
        self._previous_total: Count = 0.0
        self._weighed: MicroBatch | None = None

    def trained(self) -> list[Tensor]:
        return list(dict.fromkeys(each for optimizer in self._engine.optimizers for each in parameters_of(optimizer)))

    def weigh(
        self, loss: Tensor | None, mean_over: object, divided_by: int, *, is_rebuilt: bool, any_rank: AnyRank
    ) -> Weighing:
        """Collective. A ``loss`` of None skips the batch. The loop has divided the loss by ``divided_by``."""
        engine = self._engine
        count = self._own_count(loss, mean_over)
        given = mean_over is not None
        # A loss without a graph that is not skipped goes the usual way, to torch's own error.
        has_graph = loss is not None and (
            may_reach_parameters(loss, self.trained) if loss.requires_grad else isinstance(count, Tensor) or count > 0
        )
        own = self._report(count, given=given, has_graph=has_graph, called_backward=True)
        is_plain = not (given or is_rebuilt or loss is None or engine.feed.micro_batch or self._counts_given)
        # Where users accumulate plain losses by hand, ranks may do so unequally often, and so cannot meet.
        is_alone = (
            is_plain and engine.workload.user_calls_backward and not (engine.syncing or engine.backward_communicates)
        )
        if is_alone or not self._on_any_rank(not (is_plain and has_graph) or own.labels_ignored > 0, any_rank):
            self._join_step([own]).counts_given = False
            return Weighing(count, count == 0, [engine.rank] * has_graph, [engine.rank] * (not has_graph))
        reports = self._exchange(own._replace(is_rebuilt=is_rebuilt))
        weighing = self._agree(count, reports, divided_by, called_backward=True)
        rebuilt = [rank for rank, each in enumerate(reports) if each.is_rebuilt]
        if rebuilt and loss is not None and not weighing.without_graph:
            reached = engine.collective.gather_objects(parameters_reached(loss))
            if len(set(reached)) > 1:
                raise no_graph_error(engine.plan, rebuilt)
        return weighing

    def weigh_absence(self, any_rank: AnyRank) -> Weighing | None:
        """Collective, for a rank that comes to the step without a synchronising backward pass. None if all do."""
        share = 0.0 if self._counts_given else self._engine.feed.batch_share
        self._on_any_rank(True, any_rank)
        reports = self._exchange(self._report(share, given=False, has_graph=False, called_backward=False))
        if not any(each.called_backward for each in reports):
            return None
        return self._agree(share, reports, 1, called_backward=False)

    def make_exact(self) -> None:
        """Divide by the total so far. Call it on averaged gradients."""
        if self._step is not None and self._step.mean.passes:
            self._step.mean.divide_by(self._step.mean.total)

    def is_skipped(self) -> bool:
        """Whether no rank had anything to count in any of this step's batches."""
        step = self._step
        return step is not None and (step.counts_given is None or (step.counts_given and not step.mean.read_total()))

    @property
    def has_open_step(self) -> bool:
        return self._step is not None

    def end_step(self) -> None:
        if self._step is not None and self._step.mean.passes:
            self._previous_total = self._step.mean.total
        self._step = None

    def require_backward(self) -> None:
        """``global_batch_size`` weighs each batch in ``backward``, so none may go round it."""
        feed = self._engine.feed
        if feed.micro_batch is not None and feed.micro_batch is not self._weighed:
            raise ConfigurationError(
                "global_batch_size is set, and the optimizer was stepped for a batch whose loss it has not weighed. "
                "Call strategy.backward(loss) or self.manual_backward(loss) for each, with mean_over=0 to skip it."
            )

    # This rank's part.

    @property
    def _counts_given(self) -> bool:
        return self._step is not None and bool(self._step.counts_given)

    def _on_any_rank(self, is_unusual: bool, any_rank: AnyRank) -> bool:
        """Only then do the ranks exchange reports, so that an ordinary step has no collective more."""
        return is_unusual if self._engine.collective.size == 1 else any_rank(is_unusual)

    def _own_count(self, loss: Tensor | None, mean_over: object) -> Count:
        engine, feed = self._engine, self._engine.feed
        self._weighed = micro_batch = feed.micro_batch
        if micro_batch is None and (size := engine.plan.options.global_batch_size):
            raise ConfigurationError(
                f"global_batch_size={size} is set, but backward was called outside a training batch. "
                "Call it inside `for batch in strategy.shard(loader):`, or in training_step."
            )
        if loss is None:
            return 0.0
        if mean_over is None:
            return feed.batch_weight
        count, share = checked_count(mean_over), engine.share_of_count(loss)
        return count * share if share else 0.0

    def _report(self, count: Count, *, given: bool, has_graph: bool, called_backward: bool) -> RankReport:
        engine = self._engine
        looks = not given and _LABELS_WARNING not in engine.context.warned
        labels = Labels.of(engine.feed.labels if looks else None)
        return RankReport(
            items=0.0 if isinstance(count, Tensor) else count,
            count_is_on_gpu=isinstance(count, Tensor),
            gave_count=given,
            has_graph=has_graph,
            is_rebuilt=False,
            syncing=engine.syncing,
            called_backward=called_backward,
            holds_gradients=self._step is not None and engine.gradients.exist(self.trained()),
            labels_kept=labels.kept,
            labels_ignored=labels.ignored,
        )

    def _exchange(self, own: RankReport) -> list[RankReport]:
        world = self._engine.collective
        if world.size == 1:
            return [own]
        with operation("backward", sealed=True):
            return exchange(world, own)

    # What all ranks conclude alike.

    def _agree(self, count: Count, reports: list[RankReport], divided_by: int, *, called_backward: bool) -> Weighing:
        engine, size = self._engine, self._engine.collective.size
        if any(each.gave_count and each.counts for each in reports):
            reports = [each if each.called_backward else each._replace(items=0.0) for each in reports]
            count = count if called_backward else 0.0
        step = self._join_step(reports)
        counting = [each for each in reports if each.counts]
        any_gradient = any(each.adds_gradients for each in counting)  # else zeros would stand where None belongs
        with_graph, without_graph = _divided([bool(each.has_graph and any_gradient) for each in reports], size)
        if not counting:
            return Weighing(0.0, True, with_graph, without_graph)
        micro_batch, previous_batch = engine.feed.micro_batch, step.micro_batch
        step.micro_batch = micro_batch
        step.counts_given = bool(counting[0].gave_count)
        total: Count = sum(each.items for each in reports)
        if step.counts_given:
            if any(each.count_is_on_gpu for each in reports):
                total = self._sum_on_gpu(count)
            self._add_items(step.mean, total, divided_by if micro_batch is None else micro_batch.count)
        elif micro_batch is not None:
            if micro_batch is not previous_batch:  # several losses of one batch add up
                step.mean.add(total)
            step.mean.start_with(micro_batch.step_rows * size / engine.data_replica[1])
        else:
            return Weighing(count * size / total, count == 0, with_graph, without_graph)
        weight = step.mean.weight_of(count) * (size * divided_by)
        return Weighing(weight, count == 0, with_graph, without_graph)

    def _sum_on_gpu(self, count: Count) -> Tensor:
        world = self._engine.collective
        total = torch.zeros((), dtype=torch.float64, device=world.device) + count
        world.reduce_(total, "sum")
        return total

    def _add_items(self, mean: WeightedMean, items: Count, expected_passes: int) -> None:
        engine, was_exact = self._engine, mean.is_exact
        mean.add(items)
        likely = mean.total if engine.syncing else mean.total * max(expected_passes / mean.passes, 1.0)
        if engine.precision.compute_dtype is not torch.float16:
            mean.start_with(likely)
        elif engine.gradients.edits_while_accumulating or (was_exact and engine.syncing):
            mean.divide_by(likely)  # float16 has no room for a first batch that is unlike the others
        else:
            mean.start_with(power_of_two_near(likely, self._previous_total))

    def _join_step(self, reports: list[RankReport]) -> OpenStep:
        """The step that this pass belongs to, which it must fit."""
        engine, step = self._engine, self._step
        was_zeroed = step is not None and step.has_gradients and not any(each.holds_gradients for each in reports)
        if step is not None and (micro_batch := engine.feed.micro_batch) is not None:
            check_boundary(step, micro_batch, was_zeroed=was_zeroed)
            was_zeroed |= micro_batch.index == 0 and micro_batch is not step.micro_batch
        if step is None or was_zeroed:
            mean = WeightedMean(lambda factor: engine.gradients.scale(self.trained(), factor))
            step = self._step = OpenStep(mean=mean)
        counting = {rank: each for rank, each in enumerate(reports) if each.counts}
        check_alike(step, reports, counting)
        if step.counts_given and counting and len(engine.optimizers) > 1 and step.mean.is_exact:
            raise ConfigurationError(
                "mean_over was given for two backward passes before one optimizer step. With several optimizers they "
                "may be parts of one mean, or two losses. Step each optimizer right after its loss's backward pass, "
                "and put all but the last part of a mean under strategy.accumulate() or block_backward_sync()."
            )
        step.has_gradients |= any(each.adds_gradients for each in counting.values())
        self._compare_labels(step, [Labels(each.labels_kept, each.labels_ignored) for each in counting.values()])
        return step

    def _compare_labels(self, step: OpenStep, labels: list[Labels]) -> None:
        engine = self._engine
        known = [each for each in (step.labels, *labels) if each is not None and each.kept >= 0]
        if len({each.kept for each in known}) > 1 and any(each.ignored for each in known):
            line = 'return {"loss": loss, "mean_over": n}'
            if engine.workload.user_calls_backward:
                line = f"{'self.manual_' if engine.workload.manual else 'strategy.'}backward(loss, mean_over=n)"
            engine.context.warn_once(_LABELS_WARNING.format(line=line), key=_LABELS_WARNING)
        step.labels = known[-1] if known else None


def _divided(flags: list[bool], size: int) -> tuple[Sequence[int], Sequence[int]]:
    """The ranks that have their flag set, and the others. Flags that are all alike may be fewer than the ranks."""
    if len(set(flags)) == 1:
        return (range(size), []) if flags[0] else ([], range(size))
    return [rank for rank in range(size) if flags[rank]], [rank for rank in range(size) if not flags[rank]]
