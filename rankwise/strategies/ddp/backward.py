"""What DDP's reducer cannot follow in a backward pass: how to know it, and how to say it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from rankwise.diagnostics import activity
from rankwise.diagnostics.stopwatch import WAITING
from rankwise.errors import ConfigurationError
from rankwise.strategies.graph import nodes_behind
from rankwise.strategies.replicas import listed

Reduced = Mapping[Tensor, tuple[str, torch.Size]]
"""The reducer's parameters, with the name and shape that each had at set-up."""


def leaves_of(loss: Tensor) -> set[Tensor]:
    """The tensors that ``loss`` sends gradients to."""
    return {node.variable for node in nodes_behind(loss) if hasattr(node, "variable")}


def is_reentrant(loss: Tensor) -> bool:
    """Whether backward will start further ones, as torch's, DeepSpeed's and Megatron's ``CheckpointFunction`` do."""
    return any("CheckpointFunction" in node.name() for node in nodes_behind(loss))


@contextmanager
def counting_gradients(parameters: Iterable[Tensor]) -> Iterator[Counter[Tensor]]:
    counts: Counter[Tensor] = Counter()
    with ExitStack() as hooks:
        for each in parameters:
            hooks.enter_context(each.register_post_accumulate_grad_hook(lambda own: counts.update([own])))
        yield counts


@contextmanager
def timing_final_wait(loss: Tensor) -> Iterator[None]:
    """The reducer waits for its buckets in one of autograd's final callbacks, and ours is queued before it."""
    watch = activity.current().stopwatch
    with ExitStack() as undo:

        def begin_wait() -> None:
            watch.enter(WAITING)
            undo.callback(watch.leave)

        if loss.grad_fn is not None:
            queue = torch.autograd.Variable._execution_engine.queue_callback
            undo.enter_context(loss.grad_fn.register_prehook(lambda _: queue(begin_wait)))
        yield


def sparse_tables(module: nn.Module) -> list[Tensor]:
    tables = (each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    return [each.weight for each in tables if each.sparse and each.weight.requires_grad]


def unshare_sparse_gradients(module: nn.Module) -> ExitStack:
    """Tables whose outputs are added get gradients with the same values in memory, which DDP would divide twice."""
    hooks = ExitStack()
    for table in sparse_tables(module):
        hooks.enter_context(table.register_hook(_own_copy))
    return hooks


@torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
def _own_copy(gradient: Tensor) -> Tensor:
    return gradient.clone()


def changed(module: nn.Module, reduced: Reduced) -> ConfigurationError | None:
    """The error for the reducer's parameters that the model no longer holds as they were, if there are any."""
    present = set(module.parameters())
    if names := [name for each, (name, shape) in reduced.items() if each not in present or each.shape != shape]:
        return ConfigurationError(
            f"The model has replaced, removed or resized {listed(names)} during training, and DDP waits for the old "
            "gradients. Change the model between two calls of fit or setup, or copy new values into the old parameters."
        )
    return None


def explained(error: RuntimeError, module: nn.Module, reduced: Reduced) -> ConfigurationError | None:
    """The reducer's error, in terms of the user's model."""
    message = str(error)
    if "mark a variable ready only once" in message:
        return ConfigurationError(
            "A parameter got a gradient twice in one backward pass, or was hidden from DDP's search for unused ones. "
            "Reentrant activation checkpointing does both. Pass use_reentrant=False to checkpoint(), or use "
            "DDP(static_graph=True) if every step runs the same layers. The error above names the parameter."
        )
    if any(words in message for words in ("sparse gradient to be defined", "have sparse gradient", "SparseTensorImpl")):
        return ConfigurationError(
            "DDP reduces a sparse gradient only for an Embedding or EmbeddingBag with sparse=True that every rank uses "
            "in every step, and whose weight is used nowhere else. Drop sparse=True, or use the table in that way."
        )
    return changed(module, reduced) if "invalid gradient" in message else None
