"""Keeping whole replicas equal, over any collective."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from rankwise.collectives import Collective
from rankwise.collectives.base import as_contiguous
from rankwise.collectives.shared_shards import shared_memory_of
from rankwise.strategies.gradients import highest_on_any_rank

_BUCKET_BYTES = 25 * 2**20
WORTH_A_CALL_BYTES = 2**17
"""Packing this much into a bucket takes longer than a call of its own through shared memory."""
_GRADIENT_TAG = -3


def broadcast_module(collective: Collective, module: nn.Module) -> None:
    """Give every rank the parameters and buffers of rank zero."""
    named = without_ignored(module, (*module.named_parameters(), *module.named_buffers()))
    broadcast_tensors(collective, [tensor for _, tensor in named])


def without_ignored(module: nn.Module, named: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Leave out what the model has declared, in DDP's way, to be each rank's own."""
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    return [(name, tensor) for name, tensor in named if name not in ignored]


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def broadcast_tensors(collective: Collective, tensors: Sequence[Tensor]) -> None:
    if collective.size > 1:
        _in_buckets(collective.broadcast_, tensors)


def average_gradients(collective: Collective, parameters: Sequence[Tensor]) -> None:
    """Average gradients over the ranks. One that no rank has stays None, as it would in one process."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad or parameter.grad is not None]
    if collective.size == 1 or not trainable:
        return
    layouts = [0 if p.grad is None else 2 if p.grad.is_sparse else 1 for p in trainable]
    found = highest_on_any_rank(collective, layouts)
    used = [(parameter, layout == 2) for parameter, layout in zip(trainable, found, strict=True) if layout]
    gradients = {p: _writable_gradient(p) for p, _ in used}
    large = _average_large(collective, gradients)
    _in_buckets(collective.reduce_, [gradient for p, gradient in gradients.items() if p not in large])
    for parameter, sparse in used:
        parameter.grad = gradients[parameter].to_sparse(1) if sparse else gradients[parameter]


def _writable_gradient(parameter: Tensor) -> Tensor:
    """A function such as ``sgn`` gives zeros that have no memory."""
    gradient = parameter.grad
    return torch.zeros_like(parameter) if gradient is None or gradient._is_zerotensor() else gradient.to_dense()


def _average_large(collective: Collective, gradients: dict[Tensor, Tensor]) -> set[Tensor]:
    """Through shared memory, large gradients are averaged where they lie. Returns their parameters."""
    if (shared := shared_memory_of(collective)) is None:
        return set()
    large = [p for p, each in gradients.items() if shared.carries(each) and each.nbytes >= WORTH_A_CALL_BYTES]
    for parameter in large:
        in_memory_order = gradients[parameter].data.permute(parameter.dim_order())
        with as_contiguous(in_memory_order) as dense:
            shared.all_reduce(dense, "sum", tag=_GRADIENT_TAG, divisor=collective.size)
    return set(large)


def _in_buckets(communicate: Callable[[Tensor], None], tensors: Sequence[Tensor]) -> None:
    for bucket in _buckets(tensors):
        if len(bucket) == 1:
            communicate(bucket[0].data)
            continue
        flat = torch.cat([tensor.detach().reshape(-1) for tensor in bucket])
        communicate(flat)
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.data.copy_(part.view_as(tensor))  # .data: a graph that saved the tensor stays valid


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    open_buckets: dict[tuple[torch.dtype, torch.device], tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        kind = (tensor.dtype, tensor.device)
        bucket, size = open_buckets.get(kind, ([], 0))
        if bucket and size + tensor.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        open_buckets[kind] = (bucket, size + tensor.nbytes)
    for bucket, _ in open_buckets.values():
        yield bucket
