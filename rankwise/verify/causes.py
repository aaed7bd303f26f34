"""Why two runs differ. A cause is named only where the step's evidence shows it."""

import math
from collections.abc import Iterator

from rankwise.verify.measures import GradientGap
from rankwise.verify.request import Cause
from rankwise.verify.step import Step

UNSPLIT = Cause(
    kind="unsplit_data",
    explanation="The loader is not split over the ranks, so every row counts once for each rank.",
    fix="Split it by rank or, for an IterableDataset, pass shard_streams=True.",
)
SETTING = Cause(
    kind="setting_follows_ranks",
    explanation="The script computes it from something that changes with the number of ranks, such as world_size.",
    fix="Compute it from the global batch, and take a schedule's length from the split loader.",
)
RANKS_DECIDE_ALONE = Cause(
    kind="ranks_decide_alone",
    explanation="The ranks disagree among themselves: each draws it, or derives it from a value of its own.",
    fix="Broadcast it from rank zero, or log the value that it follows with sync_dist=True.",
)
REPLICAS_DRIFT = Cause(
    kind="replicas_drift",
    explanation="Each rank sets it outside the optimizer, from its own rows or its own random numbers.",
    fix="Compute the value over all ranks, with reduce or all_gather, before you write it.",
)
BUFFER = Cause(
    kind="buffer_statistic",
    explanation="The gradients agree, but this buffer follows the rows, and only rank zero's copy is kept.",
    fix="Reduce what you add to it over the ranks. For BatchNorm, pass sync_batchnorm=True.",
)
UPDATE = Cause(
    kind="optimizer",
    explanation="Both optimizers got the same gradients, so this one, or a hook, acts on more than a rank's shard.",
    fix="Use an optimizer that treats each value by itself, or strategy='ddp'.",
)
EDIT = Cause(
    kind="weight_edit",
    explanation="It is changed outside the optimizer, and that change does not have the same effect on the ranks.",
    fix="Write it with strategy.state.write_weight, from a value that is the same on all ranks.",
)


def of_gradients(step: Step, gap: GradientGap, tolerance: float, *, plain_loop: bool) -> list[Cause]:
    if not step.has_same_batches:
        return [_accumulation(step)]
    proven = [*_scale(step, gap, tolerance)] or [*_unequal_means(step, plain_loop=plain_loop)]
    if not proven and (unfair := [*_unfair(step)]):
        return unfair
    return [*proven, *_mixing_module(step, tolerance)] or [_what_is_left(step, gap, tolerance)]


def _accumulation(step: Step) -> Cause:
    return Cause(
        kind="accumulation",
        explanation=f"A step has {len(step.ranks[0].losses)} backward passes on a rank, and {len(step.own.losses)} in "
        "one process, so the two do not take the same rows.",
        fix="Make the rows of a step, over all ranks, independent of their number.",
    )


def _scale(step: Step, gap: GradientGap, tolerance: float) -> Iterator[Cause]:
    factor, ranks = gap.scale(tolerance), len(step.ranks)
    if factor is None or abs(factor - 1) < 0.1:
        return
    own_loss, their_loss = step.losses()
    is_a_share = math.isclose(factor * ranks, 1, rel_tol=10 * tolerance)
    start = f"The ranks' gradients are {factor:.3g} times the one process's, and otherwise right."
    if is_a_share and math.isclose(their_loss * ranks, own_loss, rel_tol=10 * tolerance):
        explanation = f"{start} The loss is a sum over rows, and the ranks' gradients are averaged."
        yield Cause(
            kind="summed_loss", explanation=explanation, fix="Take the mean, or multiply the loss by world_size."
        )
    elif is_a_share and not step.loss_differs(tolerance):
        explanation = f"{start} The losses agree, so each rank's gradient reaches only its own rows, as after a gather."
        yield Cause(kind="gather_without_gradient", explanation=explanation, fix="Pass sync_grads=True to all_gather.")
    elif not any(_unequal_means(step, plain_loop=False)):
        yield Cause(
            kind="scale", explanation=start, fix="Look for a factor, such as world_size, in the loss or a hook."
        )


def _unequal_means(step: Step, *, plain_loop: bool) -> Iterator[Cause]:
    """A mean whose items in one process are those of the ranks together, who are not weighed by their numbers."""
    for site, counts, total in step.means():
        losses = step.losses_at(site)
        if not math.isclose(sum(counts), total, rel_tol=1e-4) or len(losses) != len(counts) or not total:
            continue
        weights = [loss.weight for loss in losses]
        if all(math.isclose(a * total, b * sum(weights), rel_tol=1e-4) for a, b in zip(weights, counts, strict=True)):
            continue
        start = f"The loss at {site[1]} is a mean over tokens or other items. The ranks have {_listed(counts)} of them"
        if any(loss.mean_over is None for loss in losses):
            line = "strategy.backward(loss, mean_over=n)" if plain_loop else 'return {"loss": loss, "mean_over": n}'
            fix = f"Say how many there are: `{line}`, with n such as (labels != -100).sum()."
            yield Cause(kind="token_mean", explanation=f"{start}, and their losses are not weighed by that.", fix=fix)
        else:
            fix = "Count the items that the loss counts. A causal model shifts its labels: use labels[:, 1:]."
            yield Cause(kind="wrong_mean_over", explanation=f"{start}, but mean_over is {_listed(weights)}.", fix=fix)
        return


def _unfair(step: Step) -> Iterator[Cause]:
    if sources := list(dict.fromkeys(step.own.uncontrolled)):
        yield Cause(
            kind="randomness",
            explanation=f"The step draws from {', '.join(sources[:3])}, which cannot be made the same in both runs.",
            fix="Draw from torch, one number or more for each row, or with one seed on all ranks. Or turn it off.",
            spoils_comparison=True,
        )
    if not step.has_batches:
        yield Cause(
            kind="own_batches",
            explanation="The batches do not come through rankwise, so the one process may have had other rows.",
            fix="Take them from strategy.shard(loader).",
            spoils_comparison=True,
        )


def _mixing_module(step: Step, tolerance: float) -> Iterator[Cause]:
    """The first module that got the same first row in both runs, and made something else of it."""
    for own, theirs in zip(step.own.calls, step.ranks[0].calls, strict=False):
        if own.name != theirs.name or not _agree(own.inputs, theirs.inputs, tolerance):
            return
        if _agree(own.outputs, theirs.outputs, tolerance):
            continue
        start = f"{own.name or 'The model'} ({own.kind}) gives another output for the same row"
        if "BatchNorm" in own.kind:
            explanation = f"{start}: BatchNorm takes its statistics from each rank's rows alone."
            yield Cause(kind="batch_norm", explanation=explanation, fix="Pass sync_batchnorm=True.")
        else:
            explanation = f"{start}, so it looks at the other rows.{_or_padding(step)}"
            fix = "Take its statistics over all ranks, with all_gather(..., sync_grads=True)."
            yield Cause(kind="module_across_rows", explanation=explanation, fix=fix)
        return


def _padded_shapes(step: Step) -> str | None:
    shapes = [each.shapes[0] for each in step.ranks if each.shapes]
    unlike = (tensors for tensors in zip(*shapes, strict=False) if len({shape[1:] for shape in tensors}) > 1)
    return " and ".join(map(str, next(unlike, ()))) or None


def _or_padding(step: Step) -> str:
    shapes = _padded_shapes(step)
    return f" Or else it does not mask the padding: the ranks' batches have shapes {shapes}." if shapes else ""


def _what_is_left(step: Step, gap: GradientGap, tolerance: float) -> Cause:
    if step.loss_differs(tolerance):
        larger = [site for site, counts, total in step.means() if total > sum(counts) > max(counts) > min(counts)]
        if larger and (shapes := _padded_shapes(step)):
            return Cause(
                kind="padding",
                explanation=f"The mean at {larger[0][1]} counts the padding, of which one process has more: the ranks' "
                f"batches have shapes {shapes}.",
                fix="Leave the padding out of the loss, as with labels of -100, or pad to a fixed length.",
            )
        return Cause(
            kind="loss_across_rows",
            explanation="No module was seen to treat a row differently, but the loss is not the mean of the ranks' "
            f"losses. It relates rows to each other, as a contrastive loss does.{_or_padding(step)}",
            fix="Gather the rows with all_gather(..., sync_grads=True), or use strategy='ddp2' and training_step_end.",
        )
    if not step.own.losses:
        explanation = "It cannot be told without the loss, on which the script calls backward itself."
        return Cause(kind="unknown", explanation=explanation, fix="Use strategy.backward(loss), and verify again.")
    if gap.relative < 10 * tolerance:
        explanation = "The losses agree and the difference is small, so it may be rounding."
        return Cause(kind="rounding", explanation=explanation, fix="Try --precision 64-true, or raise --tolerance.")
    return Cause(
        kind="backward",
        explanation="The losses agree, so the difference arises in backward: in a gather without gradients, a hook "
        "on a gradient, or the engine.",
        fix="Pass sync_grads=True to all_gather. If --strategy ddp agrees, the engine is the cause.",
    )


def _agree(own: list[list[float]], theirs: list[list[float]], tolerance: float) -> bool:
    for first, second in zip(own, theirs, strict=False):
        pairs = [pair for pair in zip(first, second, strict=False) if all(map(math.isfinite, pair))]
        if math.hypot(*(a - b for a, b in pairs)) > tolerance * math.hypot(*(a for a, _ in pairs)) + 1e-6:
            return False
    return True


def _listed(numbers: list[float]) -> str:
    *others, last = (f"{number:g}" for number in numbers)
    return f"{', '.join(others)} and {last}"
