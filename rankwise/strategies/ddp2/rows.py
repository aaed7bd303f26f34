"""Splitting a batch by rows, and joining the outputs again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from rankwise.collectives import Collective
from rankwise.containers import leaves_in, map_leaves
from rankwise.data.counts import checked_count
from rankwise.errors import ConfigurationError

_PLAIN = (str, bytes, int, float)


@dataclass(frozen=True)
class Split:
    """How many of a batch's rows each rank of the node has. A rank with none runs the first row, for nothing."""

    counts: tuple[int, ...]

    @classmethod
    def of(cls, batch: object, ranks: int) -> "Split":
        leaves = leaves_in(batch, _is_column)
        arrays = [leaf for leaf in leaves if not isinstance(leaf, list | tuple)]
        lengths = sorted({len(leaf) for leaf in arrays or leaves})
        if len(lengths) != 1 or not lengths[0]:
            found = f"its tensors have {lengths} rows" if lengths else f"a {type(batch).__name__} with no tensor came"
            raise ConfigurationError(
                f"ddp2 and dp split each batch along the first dimension, but {found}. Give every tensor one row a "
                "sample, in tuples, lists, dicts or dataclasses, and keep constants in the model, or use 'ddp'."
            )
        each, extra = divmod(lengths[0], ranks)
        return cls(tuple(each + (rank < extra) for rank in range(ranks)))

    @property
    def rows(self) -> int:
        return sum(self.counts)

    def share(self, batch: object, rank: int) -> Any:
        start = sum(self.counts[:rank])
        own = slice(start, start + self.counts[rank]) if self.counts[rank] else slice(0, 1)
        return map_leaves(lambda leaf: leaf[own] if len(leaf) == self.rows else leaf, batch, _is_column)

    def join(self, outputs: object, node: Collective) -> Any:
        """Collective: what one device would have made of the whole batch, with gradients."""
        if isinstance(outputs, Mapping) and outputs.get("mean_over") is not None:
            outputs = self._ready_to_join(outputs, node)
        own = leaves_in(outputs, _is_output)
        sketches = node.gather_objects([_sketch(leaf) for leaf in own])
        if any(len(other) != len(own) for other in sketches):
            raise ConfigurationError(
                f"The node's ranks returned {[len(other) for other in sketches]} values from one step, and ddp2 and dp "
                "join them one by one. Return the same keys on every rank."
            )
        joined = iter([self._join(leaf, parts, node) for leaf, *parts in zip(own, *sketches, strict=True)])
        return map_leaves(lambda _: next(joined), outputs, _is_output)

    def _ready_to_join(self, outputs: Mapping[str, Any], node: Collective) -> dict[str, Any]:
        """Joining takes a mean by rows. Make that the mean of the loss by its counts, and their sum."""
        rows = self.counts[node.rank]
        count = torch.zeros((), device=node.device) + checked_count(outputs["mean_over"]) * bool(rows)
        total = node.reduce(count.float(), "sum")
        ready = {**outputs, "mean_over": total}
        if isinstance(loss := outputs.get("loss"), Tensor) and not loss.dim():
            weight = count / (total + (total == 0)) * (self.rows / max(rows, 1))
            ready["loss"] = torch.where(count == 0, 0, loss * weight.to(loss.dtype))
        return ready

    def _join(self, leaf: Any, parts: Sequence[Any], node: Collective) -> Any:
        if isinstance(leaf, Tensor):
            return self._join_tensors(leaf, parts, node)
        real = [(part, count) for part, count in zip(parts, self.counts, strict=True) if count]
        if isinstance(leaf, float):
            return sum(part * count for part, count in real) / self.rows
        if hasattr(leaf, "__array__"):
            import numpy

            return numpy.concatenate([part for part, _ in real])
        if all(len(part) == count for part, count in real):
            return type(leaf)(item for part, _ in real for item in part)
        return leaf

    def _join_tensors(self, tensor: Tensor, sketches: Sequence[Any], node: Collective) -> Tensor:
        shapes = [shape for shape, _, _ in sketches]
        if len({(len(shape), *shape[1:], dtype) for shape, dtype, _ in sketches}) > 1:
            raise ConfigurationError(
                f"The node's ranks returned tensors of {[each[:2] for each in sketches]} from one step, which "
                "cannot be joined along the first dimension. Return one row a sample, and compare samples "
                "after they are joined."
            )
        if not tensor.requires_grad and any(differentiable for _, _, differentiable in sketches):
            tensor = tensor.detach().requires_grad_()  # or the other ranks would wait for this one in backward
        real = [rank for rank, count in enumerate(self.counts) if count]
        if tensor.dim():
            missing = max(shape[0] for shape in shapes) - len(tensor)
            padded = torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor
            stacked = node.all_gather(padded, sync_grads=tensor.requires_grad)
            return torch.cat([stacked[rank, : shapes[rank][0]] for rank in real])
        stacked = node.all_gather(tensor, sync_grads=tensor.requires_grad)
        if not tensor.is_floating_point():
            return torch.stack([stacked[rank] for rank in real]).sum()
        return torch.stack([stacked[rank] * (self.counts[rank] / self.rows) for rank in real]).sum()


def is_gather(node: Node) -> bool:
    """Whether ``node`` is the backward of ``Collective.all_gather``."""
    return isinstance(getattr(node, "collective", None), Collective)


def _is_column(value: object) -> bool:
    """A tensor or array with rows, or a list of plain values, which is how loaders collate strings."""
    if isinstance(value, list | tuple):
        return bool(value) and not hasattr(value, "_fields") and all(isinstance(item, _PLAIN) for item in value)
    return hasattr(value, "__array__") and getattr(value, "ndim", 0) > 0


def _is_output(value: object) -> bool:
    return isinstance(value, Tensor | float) or _is_column(value)


def _sketch(leaf: object) -> Any:
    return (tuple(leaf.shape), leaf.dtype, leaf.requires_grad) if isinstance(leaf, Tensor) else leaf
