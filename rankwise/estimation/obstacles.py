"""Why recomputing blocks, or taking a batch in parts, would change what a loop computes."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from rankwise.data.counts import Labels
from rankwise.data.inspection import length_of
from rankwise.estimation.recording import Trace
from rankwise.strategies.fsdp.policies import repeated_blocks

_GIVE_GLOBAL_BATCH = "Pass global_batch_size= in its place"


def to_recomputing(modules: Sequence[nn.Module], updated: Collection[Tensor]) -> str | None:
    """``updated`` are the buffers that the step has changed."""
    blocks = [block for module in modules for block in repeated_blocks(module)]
    if not blocks:
        return "the model has no repeated blocks"
    layer = _stateful_layer(blocks, updated)
    return layer and f"{layer} would update its buffers twice"


def to_splitting(modules: Sequence[nn.Module], updated: Collection[Tensor]) -> str | None:
    layers = (layer for module in modules for layer in module.modules())
    norm = next((type(each).__name__ for each in layers if isinstance(each, _BatchNorm) and each.training), None)
    layer = norm or _stateful_layer(modules, updated)
    return layer and f"{layer} takes statistics over each batch"


def _stateful_layer(modules: Sequence[nn.Module], updated: Collection[Tensor]) -> str | None:
    layers = (layer for module in modules for layer in module.modules())
    return next(
        (type(layer).__name__ for layer in layers if any(map(updated.__contains__, layer.buffers(False)))), None
    )


def in_labels(labels: Tensor | None) -> str | None:
    """For a loss without ``mean_over``."""
    if Labels.of(labels).ignored:
        return "the loss is a mean over the labels other than -100. Give their number as mean_over"
    return None


def in_accumulation(trainer: Any, loader: object, step_rows: int | None) -> str | None:
    """For a loop that accumulates without ``global_batch_size``."""
    if trainer is None or not trainer.lightning_module.automatic_optimization:
        return f"the loop accumulates by hand. {_GIVE_GLOBAL_BATCH}"
    rows = length_of(getattr(loader, "dataset", None))
    counts_batches = any(
        type(each) is not float or each != 1 for each in (trainer.limit_train_batches, trainer.val_check_interval)
    )
    if counts_batches or not (rows and step_rows) or rows % step_rows:
        return (
            "accumulate_grad_batches gives a short last step a smaller gradient, and makes limit_train_batches and "
            f"val_check_interval count batches. {_GIVE_GLOBAL_BATCH}"
        )
    return None


def between(whole: Trace, part: Trace) -> str | None:
    """A product that shrinks along both sides compares the rows of a batch, as a contrastive loss does."""
    assert whole.timeline is not None and part.timeline is not None
    large, small = whole.timeline.products, part.timeline.products
    if len(large) == len(small) and any(a[0] != b[0] and a[1] != b[1] for a, b in zip(large, small, strict=True)):
        return "the step compares the rows of a batch with each other"
    if len(whole.terms) != len(part.terms) or not all(map(math.isclose, whole.terms, part.terms)):
        return (
            "the loss is not a mean over rows, but a sum, a function of a mean, or a mean over a mask or weights. "
            "If it is a mean, give what it divides by as mean_over"
        )
    return None
