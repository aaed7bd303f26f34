"""Collectives among XLA devices."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from rankwise.collectives.torch_group import TorchCollective
from rankwise.containers import map_tensors

T = TypeVar("T")
Step = Literal["training", "evaluation"]
GraphReduce = Callable[[Sequence[Tensor], str], list[Tensor]]
"""Adds an all-reduce of several tensors to the pending graph, and returns its results."""
_XLA_OPERATIONS = {"sum": "sum", "min": "min", "max": "max", "product": "mul"}
_GRAPH_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # TPUs are known to refuse 64-bit all-reduces


class XLACollective(TorchCollective):
    """Inside a step, XLA tensors of 16-bit and 32-bit floats are reduced by XLA, as part of the step's graph.

    Everything else goes through the host, at once. A collective in a graph runs only when its result is read, so
    outside a step, where rank zero alone may read it, it would hang.
    """

    def __init__(self, device: torch.device, gloo_group: ProcessGroup | None, graph_reduce: GraphReduce | None) -> None:
        super().__init__(device, gloo_group)
        self._graph_reduce = graph_reduce
        self._step: Step | None = None
        self._held: list[Tensor] = []
        # Data, not constants, so that all ranks compile the same program.
        self._is_rank = (torch.arange(self.size, device="cpu") == self.rank).to(device)

    @contextmanager
    def in_step(self, step: Step) -> Iterator[None]:
        previous, self._step = self._step, step
        try:
            yield
        finally:
            self._step = previous

    def end_graph(self) -> None:
        import torch_xla

        torch_xla.sync()
        self._held.clear()

    def all_reduce_many(self, tensors: Sequence[Tensor], op: str) -> list[Tensor]:
        """The reductions of XLA tensors. The graph ends only for those that XLA cannot carry to the other ranks."""

        def through_host(flat: Tensor) -> Tensor:
            self.reduce_(flat, op)
            return flat

        fetched = self._fetch([tensor for tensor in tensors if not self._xla_carries(tensor)])
        from_host = (result.to(self.device) for result in as_one_tensor(through_host, fetched))
        carried = [tensor for tensor in tensors if self._xla_carries(tensor)]
        from_graph = iter(self._graph_reduce(carried, op) if carried and self._graph_reduce else ())
        return [next(from_graph if self._xla_carries(tensor) else from_host) for tensor in tensors]

    def broadcast_many(self, tensors: Sequence[Tensor], src: int = 0) -> list[Tensor]:
        return self.all_reduce_many([torch.where(self._is_rank[src], tensor, 0) for tensor in tensors], "sum")

    def broadcast(self, value: T, src: int = 0) -> T:
        # Unpickled, an XLA tensor would land on the device that has the sender's index.
        return super().broadcast(to_host(value) if self.rank == src else value, src)

    def gather_objects(self, value: T) -> list[T]:
        return super().gather_objects(to_host(value))

    def _all_reduce(self, tensor: Tensor, op: str) -> None:
        if self._joins_graph(tensor):
            tensor.copy_(self._run_on_every_rank(self.all_reduce_many([tensor], op)[0]))
        else:
            self._on_host(tensor, partial(super()._all_reduce, op=op))

    def _all_gather(self, tensor: Tensor) -> Tensor:
        if self._joins_graph(tensor):
            own_row = torch.where(self._is_rank.view(-1, *[1] * tensor.dim()), tensor.unsqueeze(0), 0)
            return self._run_on_every_rank(self.all_reduce_many([own_row], "sum")[0])
        return super()._all_gather(self._fetch([tensor])[0]).to(tensor.device)

    def _broadcast(self, tensor: Tensor, src: int) -> None:
        if self._joins_graph(tensor):
            tensor.copy_(self._run_on_every_rank(self.broadcast_many([tensor], src)[0]))
        else:
            self._on_host(tensor, partial(super()._broadcast, src=src))

    def _joins_graph(self, tensor: Tensor) -> bool:
        return self._step is not None and self._xla_carries(tensor)

    def _xla_carries(self, tensor: Tensor) -> bool:
        return self._graph_reduce is not None and is_xla(tensor) and tensor.dtype in _GRAPH_DTYPES

    def _run_on_every_rank(self, result: Tensor) -> Tensor:
        """XLA computes only live tensors, so a rank that dropped ``result`` would leave the others waiting."""
        self._held.append(result.clone())  # the caller may overwrite its own
        if self._step == "evaluation":  # then one rank alone may even read it. In training, a cut would cost memory.
            self.end_graph()
        return result

    def _on_host(self, tensor: Tensor, change: Callable[[Tensor], None]) -> None:
        (staged,) = self._fetch([tensor])
        change(staged)
        if is_xla(tensor):
            tensor.copy_(staged)

    def _fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if not any(is_xla(tensor) for tensor in tensors):
            return list(tensors)
        self.end_graph()  # else each copy would compute what is pending, and forget it
        return [tensor.detach().cpu() for tensor in tensors]


def reduce_over_tpus(tensors: Sequence[Tensor], op: str) -> list[Tensor]:
    import torch_xla.core.xla_model as xm

    return list(xm.all_reduce(_XLA_OPERATIONS[op], [tensor.detach().clone() for tensor in tensors]))


class ReduceOverThreads:
    """XLA's all-reduce among the CPU devices of one process, where the one that ``xm.all_reduce`` emits never meets."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._groups = [list(range(size))]
        # These all-reduces share one channel, so each is made to wait for the last: all devices keep one order.
        self._token = torch.zeros(2, device="cpu").to(device)

    def __call__(self, tensors: Sequence[Tensor], op: str) -> list[Tensor]:
        import torch_xla

        def reduce(flat: Tensor) -> Tensor:
            chained = torch.cat([flat, self._token.to(flat.dtype)])
            result: Tensor = torch_xla._XLAC._xla_spmd_all_reduce(_XLA_OPERATIONS[op], chained, 1.0, self._groups)
            self._token = result[-2:].to(torch.float32, copy=True)
            return result[:-2]

        return as_one_tensor(reduce, tensors)


def as_one_tensor(function: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Apply ``function`` to the concatenation of each dtype's tensors, and take its result apart again."""
    results: dict[int, Tensor] = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        members = {index: tensor for index, tensor in enumerate(tensors) if tensor.dtype is dtype}
        flat = function(torch.cat([tensor.detach().reshape(-1) for tensor in members.values()]))
        parts = flat.split([tensor.numel() for tensor in members.values()])
        results |= {index: part.view(tensors[index].shape).clone() for index, part in zip(members, parts, strict=True)}
    return [results[index] for index in range(len(tensors))]


def is_xla(tensor: Tensor) -> bool:
    return tensor.device.type == "xla"


def to_host(value: T) -> T:
    """``value`` with its XLA tensors copied to the CPU."""
    return cast(T, map_tensors(lambda tensor: tensor.detach().cpu() if is_xla(tensor) else tensor, value))
