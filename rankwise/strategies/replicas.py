"""Keeping whole replicas equal, over any collective."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from rankwise.collectives import Collective
from rankwise.strategies.gradients import highest_on_any_rank

_BUCKET_BYTES = 25 * 2**20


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
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p, _ in used]
    _in_buckets(collective.reduce_, gradients)
    for (parameter, sparse), gradient in zip(used, gradients, strict=True):
        parameter.grad = gradient.to_sparse(1) if sparse else gradient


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
