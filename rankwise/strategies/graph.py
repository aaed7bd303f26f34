"""Questions about a loss's autograd graph, and what backward may leave in it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from rankwise.errors import ConfigurationError
from rankwise.plan import Plan


def nodes_behind(loss: Tensor) -> Iterator[Node]:
    """Nearest first, so that a search for what is nearly always there ends at once."""
    pending = deque([loss.grad_fn])
    seen: set[Node | None] = {None}
    while pending:
        if (node := pending.popleft()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending.extend(following for following, _ in node.next_functions)


def may_reach_parameters(loss: Tensor, trained: Callable[[], Iterable[Tensor]]) -> bool:
    """``trained`` gives the optimizers' tensors, which need not be parameters."""
    leaves = [] if loss.grad_fn is not None else [loss]
    for node in nodes_behind(loss):
        leaf = getattr(node, "variable", None)
        # A custom function may hide parameters, as reentrant checkpointing does, or communicate.
        if isinstance(leaf, nn.Parameter) or isinstance(node, BackwardCFunction):
            return True
        leaves += [leaf] if isinstance(leaf, Tensor) else []
    return not set(leaves).isdisjoint(trained())


def parameters_reached(loss: Tensor) -> int:
    return sum(isinstance(getattr(node, "variable", None), nn.Parameter) for node in nodes_behind(loss))


def no_graph_error(plan: Plan, ranks: list[int]) -> ConfigurationError:
    cause = "sync_batchnorm=True" if plan.sync_batchnorm else f"this set-up of strategy={plan.strategy!r}"
    return ConfigurationError(
        f"On ranks {ranks} there is no loss, or one that misses parameters which the other ranks train. Under "
        f"{cause} all ranks communicate in every backward pass, so none can sit one out. To skip a batch, run the "
        "model on it all the same, and give its loss with mean_over=0: that loss may be NaN. Or use plain 'ddp'."
    )


@contextmanager
def gradients_zeroed(leaves: Iterable[Tensor], where: Tensor | bool) -> Iterator[None]:
    """Backward adds zeros to ``leaves`` if ``where`` holds. A weight of 0 is not enough: 0 times NaN is NaN."""
    with ExitStack() as hooks:
        for leaf in dict.fromkeys(leaves):
            if leaf.requires_grad and not nn.parameter.is_lazy(leaf):
                hooks.enter_context(leaf.register_hook(partial(_zeroed, where)))
        yield


def _zeroed(where: Tensor | bool, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    if not isinstance(where, Tensor):
        return torch.zeros_like(gradient)
    if not gradient.is_sparse:
        return torch.where(where.to(gradient.device), 0, gradient)
    gradient = gradient.clone()
    gradient._values().masked_fill_(where.to(gradient.device), 0)
    return gradient
