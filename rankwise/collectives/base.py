"""Types and containers, handled once. A transport supplies four primitives."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from rankwise.containers import map_leaves
from rankwise.errors import ConfigurationError, suggest
from rankwise.health.activity import operation

T = TypeVar("T")

_OPERATIONS = {"sum": "sum", "mean": "mean", "avg": "mean", "min": "min", "max": "max", "product": "product"}


class Collective(ABC):
    """Communication among a group of ranks. Every rank of the group must make the same calls in the same order.

    Tensors stay on their device: CPU tensors travel without touching the accelerator.
    """

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank = rank
        self.size = size
        self.device = device

    def __deepcopy__(self, memo: dict[int, Any]) -> Collective:
        return self  # a copy of a model talks over the same connections

    @abstractmethod
    def _barrier(self) -> None: ...

    @abstractmethod
    def _all_reduce(self, tensor: Tensor, op: str) -> None:
        """Reduce a contiguous tensor in place. ``op`` is "sum", "min", "max" or "product"."""

    @abstractmethod
    def _all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's contiguous tensor, stacked along a new first dimension."""

    @abstractmethod
    def _broadcast(self, tensor: Tensor, src: int) -> None:
        """Overwrite a contiguous tensor with rank ``src``'s."""

    @property
    def is_open(self) -> bool:
        """False once the connections are gone: users' code may destroy the process group."""
        return True

    def barrier(self) -> None:
        if self.is_open:
            with operation("barrier"):
                self._barrier()

    def reduce(self, value: Any, op: str = "mean", *, sync_grads: bool = False) -> Any:
        """The reduction of a tensor, a number or a container of them. The argument is left as it was."""
        op = _operation_named(op)
        if sync_grads and op not in ("sum", "mean"):
            raise ConfigurationError(f"op={op!r} has no gradient here. Use 'sum' or 'mean', or drop sync_grads.")

        def reduce_leaf(leaf: Tensor | float) -> Any:
            tensor = _as_tensor(leaf)
            if tensor.dtype is torch.bool and op in ("sum", "mean"):
                tensor = tensor.long()
            if sync_grads:
                total = _Sum.apply(tensor, self)
            else:
                total = tensor.detach().clone(memory_format=torch.contiguous_format)
                self.reduce_(total, "sum" if op == "mean" else op)
            reduced = total / self.size if op == "mean" else total
            return reduced if isinstance(leaf, Tensor) else reduced.item()

        return map_leaves(reduce_leaf, value, _is_numeric)

    def reduce_(self, tensor: Tensor, op: str = "mean") -> None:
        """Reduce one tensor in place."""
        op = _operation_named(op)
        with operation("reduce"), _contiguous(tensor) as dense:
            self._all_reduce(dense, "sum" if op == "mean" else op)
            if op == "mean":
                dense.div_(self.size)

    def all_gather(self, value: Any, *, sync_grads: bool = False) -> Any:
        """Each tensor or number in ``value``, stacked over the ranks. Shapes must agree."""

        def gather_leaf(leaf: Tensor | float) -> Any:
            tensor = _as_tensor(leaf)
            with operation("all_gather"):
                return _Gather.apply(tensor, self) if sync_grads else self._all_gather(tensor.detach().contiguous())

        return map_leaves(gather_leaf, value, _is_numeric)

    def broadcast_(self, tensor: Tensor, src: int = 0) -> None:
        """Overwrite one tensor with rank ``src``'s."""
        self._check_source(src)
        with operation("broadcast"), _contiguous(tensor) as dense:
            self._broadcast(dense, src)

    def broadcast(self, value: T, src: int = 0) -> T:
        """Rank ``src``'s picklable object."""
        if self.size == 1 or not self.is_open:
            return value
        self._check_source(src)
        with operation("broadcast"):
            payload = _encode(value) if self.rank == src else None
            length = torch.tensor([0 if payload is None else len(payload)], device="cpu")
            self._broadcast(length, src)
            if payload is None:
                payload = torch.empty(int(length), dtype=torch.uint8, device="cpu")
            self._broadcast(payload, src)
        return value if self.rank == src else cast(T, self._decode(payload))

    def gather_objects(self, value: T) -> list[T]:
        """Every rank's picklable object, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        with operation("gather_objects"):
            payload = _encode(value)
            lengths = self._all_gather(torch.tensor([len(payload)], device="cpu")).flatten().tolist()
            rows = self._all_gather(torch.nn.functional.pad(payload, (0, max(lengths) - len(payload))))
        return [self._decode(row[:length]) for row, length in zip(rows, lengths, strict=True)]

    def _decode(self, payload: Tensor) -> Any:
        # A peer's GPU tensors land on this rank's GPU, not on the peer's.
        devices = {f"cuda:{index}": str(self.device) for index in range(64)} if self.device.type == "cuda" else None
        data = bytearray(len(payload))
        torch.frombuffer(data, dtype=torch.uint8).copy_(payload)
        return torch.load(io.BytesIO(data), map_location=devices, weights_only=False)

    def _check_source(self, src: int) -> None:
        if not 0 <= src < self.size:
            raise ConfigurationError(f"src={src} is not a rank. Pass one from 0 to {self.size - 1}.")


class SerialCollective(Collective):
    """A group of one."""

    def __init__(self, device: torch.device | None = None) -> None:
        super().__init__(0, 1, device or torch.device("cpu"))

    def _barrier(self) -> None:
        """There is nobody to wait for."""

    def _all_reduce(self, tensor: Tensor, op: str) -> None:
        """One value is its own reduction."""

    def _all_gather(self, tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(0).clone()

    def _broadcast(self, tensor: Tensor, src: int) -> None:
        """This rank is the source."""


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, collective: Collective) -> Tensor:
        ctx.collective = collective
        return cast(Tensor, collective.reduce(tensor, "sum"))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.collective.reduce(gradient, "sum"), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, collective: Collective) -> Tensor:
        ctx.collective = collective
        return collective._all_gather(tensor.contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.collective.reduce(gradient, "sum")[ctx.collective.rank], None


def _operation_named(op: Any) -> str:
    name = str(getattr(op, "name", op)).lower()  # torch.distributed.ReduceOp members have a name
    if name not in _OPERATIONS:
        raise ConfigurationError(f"op={op!r} is not a known reduction. {suggest(name, _OPERATIONS)}")
    return _OPERATIONS[name]


def _is_numeric(value: Any) -> bool:
    return isinstance(value, Tensor | int | float)


def _as_tensor(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")


def _encode(value: Any) -> Tensor:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


@contextmanager
def _contiguous(tensor: Tensor) -> Iterator[Tensor]:
    target = tensor.detach()
    dense = target.contiguous()
    yield dense
    if dense is not target:
        target.copy_(dense)
