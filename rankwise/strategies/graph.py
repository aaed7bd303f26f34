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

_SUMMING_OVER_RANKS = {"_SumBackward", "_GatherBackward", "SyncBatchNormBackward"}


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


def has_backward() -> bool:
    """Reentrant checkpointing runs its first forward pass without gradients of either mode."""
    return torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def parameters_reached(loss: Tensor) -> int:
    return sum(isinstance(getattr(node, "variable", None), nn.Parameter) for node in nodes_behind(loss))


def no_graph_error(plan: Plan, ranks: Iterable[int]) -> ConfigurationError:
    cause = "sync_batchnorm=True" if plan.sync_batchnorm else f"this set-up of strategy={plan.strategy!r}"
    return ConfigurationError(
        f"On ranks {list(ranks)} there is no loss, or one that misses parameters which the other ranks train. Under "
        f"{cause} all ranks communicate in every backward pass, so none can sit one out. To skip a batch, run the "
        "model on it all the same, and give its loss with mean_over=0: that loss may be NaN. Or use plain 'ddp'."
    )


@contextmanager
def gradients_zeroed(loss: Tensor, leaves: Iterable[Tensor], where: Tensor | bool) -> Iterator[None]:
    """If ``where`` holds, ``loss`` adds zeros to ``leaves``. Its weight of 0 is not enough: 0 times NaN is NaN."""
    nodes = list(nodes_behind(loss))
    clean: Callable[[Tensor | None], Tensor | None] = partial(_zeroed, where)
    with ExitStack() as hooks:
        if any(type(node).__name__ in _SUMMING_OVER_RANKS for node in nodes):
            # The other ranks' gradients pass through this graph: they must be kept, and must meet no NaN.
            clean, leaves = _without_nan, leaves if where else ()
            for node in nodes if where else ():
                if node.next_functions:
                    hooks.enter_context(node.register_hook(lambda gradients, _: tuple(map(_without_nan, gradients))))
        for leaf in dict.fromkeys(leaves):
            if leaf.requires_grad and not nn.parameter.is_lazy(leaf):
                hooks.enter_context(leaf.register_hook(clean))
        yield


def _without_nan(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.nan_to_num(0.0, torch.inf, -torch.inf)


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
