"""Types and containers, handled once. A transport supplies four primitives."""

from __future__ import annotations

import io
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from rankwise.containers import leaves_in, map_leaves, without_mesh
from rankwise.diagnostics import activity, stacks, wording
from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError, RankwiseError, suggest

T = TypeVar("T")

_OPERATIONS = {"sum": "sum", "mean": "mean", "avg": "mean", "min": "min", "max": "max", "product": "product"}
_FOLDS: dict[str, Any] = {"sum": torch.sum, "min": torch.amin, "max": torch.amax, "product": torch.prod}
COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
}
_HEADER_BYTES = 16  # the tag, padded so that what follows is aligned for every dtype
_ENCLOSED_BYTES = 496
_LARGEST_SMALL_GROUP = 8
_ENCLOSED_NUMBERS = 30  # in a large group, as float64
_EXACT_IN_FLOAT64 = (torch.bool, torch.uint8, torch.int32, torch.float32, torch.float64)
_SHIFTED_BYTES = 2**16  # beyond which bandwidth matters more than rounds


class Collective(ABC):
    """Communication among a group of ranks. Every rank of the group must make the same calls in the same order.

    Tensors stay on their device: CPU tensors travel without touching the accelerator.

    A transport pairs up whatever comes next, or aborts if the sizes differ. So each call starts with an exchange of
    one fixed size that carries the call's tag, and a small CPU tensor rides in it, which leaves one round in all.

    A small group gathers these envelopes. A large one reduces them to their maximum, so that what a rank receives does
    not grow with the group, and then only a minimum or a maximum can ride along.
    """

    compares_tags = False
    """True where the transport itself compares ``tag`` for dense CPU tensors, and calls ``mismatched``."""
    tag = 0
    """Identifies the public operation in progress and its arguments."""
    _arguments: tuple[object, ...] = ()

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

    def _gather_on_first(self, tensor: Tensor) -> Tensor | None:
        """``_all_gather`` of a CPU tensor, where only rank zero needs the result."""
        return self._all_gather(tensor)

    @property
    def can_shift(self) -> bool:
        """True where the transport has ``_shift``, and its own reduction goes round a ring, as gloo's does."""
        return False

    def _shift(self, tensor: Tensor, distance: int) -> Tensor:
        """Send a CPU tensor to the rank ``distance`` below, and return that of the rank ``distance`` above."""
        raise NotImplementedError

    @property
    def is_large(self) -> bool:
        """True where hearing from every rank costs more than a further round."""
        return self.size > _LARGEST_SMALL_GROUP

    @property
    def is_open(self) -> bool:
        """False once the connections are gone: users' code may destroy the process group."""
        return True

    def barrier(self) -> None:
        if self.is_open:
            with self._operation("barrier"):
                self._label()
                if self.compares_tags or self.size == 1:
                    self._barrier()
                else:
                    self._compare_tags()

    def reduce(self, value: object, op: str = "mean", *, sync_grads: bool = False) -> Any:
        """The reduction of a tensor, a number or a container of them. The argument is left as it was."""
        op = _operation_named(op)
        if sync_grads and op not in ("sum", "mean"):
            raise ConfigurationError(f"op={op!r} has no gradient here. Use 'sum' or 'mean', or drop sync_grads.")

        tensors = [_as_tensor(leaf) for leaf in leaves_in(value, _is_numeric)]
        if op in ("sum", "mean"):
            tensors = [tensor.long() if tensor.dtype is torch.bool else tensor for tensor in tensors]
        if sync_grads:
            totals = iter([cast(Any, _Sum).apply(tensor, self) for tensor in tensors])
        else:
            totals = iter(self._reduce_copies(tensors, "sum" if op == "mean" else op))

        def next_result(leaf: Tensor | float) -> Any:
            reduced = next(totals) / self.size if op == "mean" else next(totals)
            return reduced if isinstance(leaf, Tensor) else reduced.item()

        return map_leaves(next_result, value, _is_numeric)

    def _reduce_copies(self, tensors: list[Tensor], op: str) -> list[Tensor]:
        """Scalars of one dtype and device travel together, so that a dict of metrics costs one round."""
        bundles: dict[Any, list[int]] = {}
        for place, tensor in enumerate(tensors):
            bundles.setdefault((tensor.dtype, tensor.device) if tensor.dim() == 0 else place, []).append(place)
        totals = [tensor.detach() for tensor in tensors]
        for places in bundles.values():
            with self._operation("reduce"):
                if len(places) == 1:
                    (place,) = places
                    totals[place] = totals[place].clone(memory_format=torch.contiguous_format)
                    self._reduce(totals[place], op, checked=True)
                else:
                    packed = torch.stack([totals[place] for place in places])
                    self._reduce(packed, op, f"items {places}", checked=True)
                    for place, total in zip(places, packed, strict=True):
                        totals[place] = total.clone()
        return totals

    def reduce_(self, tensor: Tensor, op: str = "mean", *, reported_as: str | None = None) -> None:
        """Reduce one tensor in place. This is for gradients, so no round is spent on checking that the ranks agree."""
        op = _operation_named(op)
        marked = operation(reported_as, waits=self.size > 1) if reported_as else self._operation("reduce")
        with marked, as_contiguous(tensor) as dense:
            self._reduce(dense, "sum" if op == "mean" else op, checked=False)
            if op == "mean":
                dense.div_(self.size)

    def reduce_numbers(
        self, numbers: Sequence[float], op: str, dtype: torch.dtype, *, reported_as: str | None = None
    ) -> list[Any]:
        """``reduce_`` on the host, for the "sum" or "max" of numbers that travel as float64 or int32."""
        tensor = torch.tensor(numbers, dtype=dtype, device="cpu")
        self.reduce_(tensor, op, reported_as=reported_as)
        return tensor.tolist()

    def all_gather(self, value: object, *, sync_grads: bool = False) -> Any:
        """Each tensor or number in ``value``, stacked over the ranks. Shapes must agree."""

        def gather_leaf(leaf: Tensor | float) -> Any:
            tensor = _as_tensor(leaf)
            with self._operation("all_gather"):
                if sync_grads:
                    return cast(Any, _Gather).apply(tensor, self)
                return self._gather(tensor.detach().contiguous())

        return map_leaves(gather_leaf, value, _is_numeric)

    def broadcast_(self, tensor: Tensor, src: int = 0) -> None:
        """Overwrite one tensor with rank ``src``'s. Like ``reduce_``, it spends no round on checking."""
        self._check_source(src)
        with self._operation("broadcast"), as_contiguous(tensor) as dense:
            self._label(f"src={src}", dense.dtype, dense.shape)
            if self._encloses(dense):
                dense.copy_(self._exchange_tags(dense)[src])
                return
            if _is_small(dense):
                self._check_before(dense)
            self._broadcast(dense, src)

    def broadcast(self, value: T, src: int = 0) -> T:
        """Rank ``src``'s picklable object."""
        self._check_source(src)
        if self.size == 1 or not self.is_open:
            return value
        with self._operation("broadcast"):
            payload = _encode(value) if self.rank == src else None
            self._label(f"src={src}")
            own = 0 if payload is None else len(payload)
            length = self._highest(own)[0] if self.is_large else self._lengths(own)[src]
            if payload is None:
                payload = torch.empty(length, dtype=torch.uint8, device="cpu")
            self._broadcast(payload, src)
        return value if self.rank == src else cast(T, self._decode(payload))

    def gather_objects(self, value: T) -> list[T]:
        """Every rank's picklable object, in rank order, on every rank."""
        if self.size == 1:
            return [value]
        with self._operation("gather_objects"):
            self._label()
            return self._gather_encoded(value)

    def gather_on_first(self, value: T) -> list[T]:
        """``gather_objects``, where only rank zero needs the result. In a large group the others get an empty list."""
        if not self.is_large:
            return self.gather_objects(value)
        with self._operation("gather_on_first"):
            self._label()
            payload = _encode(value)
            (longest,) = self._highest(len(payload))
            lengths = self._gather_on_first(torch.tensor(len(payload), device="cpu"))
            rows = self._gather_on_first(_padded(payload, longest))
        if self.rank != 0 or rows is None or lengths is None:
            return []
        return [self._decode(row[:length]) for row, length in zip(rows, lengths.tolist(), strict=True)]

    def is_known_equal(self, value: object) -> bool:
        """Collective: whether all ranks have a value with this ``repr``, so that a gather can be spared.

        A small group says False without asking, since its gather is no dearer than the question.
        """
        if not self.is_large:
            return False
        with self._operation("a comparison of the ranks' values"):
            self._label()
            return self._all_have(value if isinstance(value, bytes) else repr(value).encode())

    def mismatched(self) -> NoReturn:
        """Raise the error for tags that differ. Every rank calls this, and the transport must still work."""
        operations = activity.current().open
        name = activity.name_of(operations) or "a collective"
        if self._arguments and operations and operations[-1].ranks is not None:  # else an engine used the transport
            name += f" ({', '.join(str(list(each) if isinstance(each, tuple) else each) for each in self._arguments)})"
        self.tag = 0
        place = f"{name} at {stacks.user_line()}"
        if (handled := sys.exc_info()[1]) is not None:  # as in an on_exception hook that saves a checkpoint
            place += f", while handling {handled!r}"
        places = self._gather_encoded(place)
        message = wording.different_collectives(dict(enumerate(places)))
        raise RankwiseError(message[0].upper() + message[1:])

    def _operation(self, name: str) -> AbstractContextManager[None]:
        return operation(name, self.size, waits=self.size > 1)

    def _label(self, *arguments: object) -> None:
        self._arguments = arguments
        self.tag = _tag_for(activity.name_of(activity.current().open), arguments)

    def _encloses(self, tensor: Tensor) -> bool:
        return 1 < self.size <= _LARGEST_SMALL_GROUP and not self.compares_tags and _is_small(tensor)

    def _check_before(self, tensor: Tensor) -> None:
        if self.size > 1 and not (self.compares_tags and _is_dense_cpu(tensor)):
            self._compare_tags()

    def _compare_tags(self) -> None:
        if self.is_large:
            self._highest()
        else:
            self._exchange_tags()

    def _highest(self, *numbers: int) -> list[int]:
        found = self._reduce_tags(torch.tensor(numbers, dtype=torch.float64, device="cpu"))
        return [int(each) for each in found.tolist()]

    def _all_have(self, data: bytes | memoryview) -> bool:
        digest = xxh3_64_intdigest(data) >> 11  # as many bits as a float64 holds
        return self._highest(digest, -digest) == [digest, -digest]

    def _reduce_tags(self, enclosed: Tensor) -> Tensor:
        """Check that all ranks are in the same call, and return the maximum of their flat ``enclosed``."""
        envelope = torch.tensor([self.tag, -self.tag] + [0] * _ENCLOSED_NUMBERS, dtype=torch.float64, device="cpu")
        envelope[2 : 2 + len(enclosed)] = enclosed
        self._combine(envelope, "max")
        if envelope[:2].tolist() != [self.tag, -self.tag]:
            self.mismatched()
        return envelope[2 : 2 + len(enclosed)]

    def _combine(self, tensor: Tensor, op: str) -> None:
        """``_all_reduce``, for a short CPU tensor in about log2(size) rounds, where a ring takes twice ``size``.

        Every rank makes equally many calls, because the watchdog tells by those counts who is behind.
        """
        if not (self.is_large and _is_dense_cpu(tensor) and 0 < tensor.nbytes <= _SHIFTED_BYTES and self.can_shift):
            self._all_reduce(tensor, op)
            return
        may_count_twice = op in ("min", "max")
        for distance in (2**power for power in range((self.size - 1).bit_length())):
            received = self._shift(tensor, distance)
            if may_count_twice or self.rank + distance < self.size:
                COMBINE[op](tensor, received, out=tensor)
        if not may_count_twice:  # each rank holds the total from itself upwards
            self._broadcast(tensor, 0)

    def _exchange_tags(self, enclosed: Tensor | None = None) -> Tensor:
        """Check that all ranks are in the same call, and return every rank's ``enclosed``."""
        envelope = torch.zeros(_HEADER_BYTES + _ENCLOSED_BYTES, dtype=torch.uint8, device="cpu")
        envelope[:4].view(torch.int32).fill_(self.tag)
        end = _HEADER_BYTES + (0 if enclosed is None else enclosed.nbytes)
        if enclosed is not None:
            envelope[_HEADER_BYTES:end].view(enclosed.dtype).copy_(enclosed.reshape(-1))
        rows = self._all_gather(envelope)
        if any(tag != self.tag for tag in rows.view(torch.int32)[:, 0].tolist()):
            self.mismatched()
        if enclosed is None:
            return rows
        return rows[:, _HEADER_BYTES:end].view(enclosed.dtype).reshape(self.size, *enclosed.shape).contiguous()

    def _reduce(self, tensor: Tensor, op: str, *contents: str, checked: bool) -> None:
        self._label(op, tensor.dtype, tensor.shape, *contents)
        if self._encloses(tensor):
            tensor.copy_(_FOLDS[op](self._exchange_tags(tensor), 0))
            return
        if self.is_large and not self.compares_tags and _is_small(tensor):
            if op in ("min", "max") and tensor.dtype in _EXACT_IN_FLOAT64 and tensor.numel() <= _ENCLOSED_NUMBERS:
                sign = 1 if op == "max" else -1
                tensor.copy_(sign * self._reduce_tags(sign * tensor.flatten().double()).view(tensor.shape))
                return
            checked = True
        if checked:
            self._check_before(tensor)
        self._combine(tensor, op)

    def _gather(self, tensor: Tensor) -> Tensor:
        self._label(tensor.dtype, tensor.shape)
        if self._encloses(tensor):
            return self._exchange_tags(tensor)
        self._check_before(tensor)
        return self._all_gather(tensor)

    def _lengths(self, own: int) -> list[int]:
        length = torch.tensor([own], device="cpu")
        return (self._exchange_tags(length) if self._encloses(length) else self._all_gather(length)).flatten().tolist()

    def _gather_encoded(self, value: T) -> list[T]:
        data = _pickled(value)
        payload = torch.frombuffer(data, dtype=torch.uint8)
        if self.is_large and self._all_have(data):  # most gathers ask whether the ranks agree, and they do
            is_immutable = isinstance(value, int | float | str | bytes | None)
            return [value if is_immutable else self._decode(payload) for _ in range(self.size)]
        lengths = self._lengths(len(payload))
        rows = self._all_gather(_padded(payload, max(lengths)))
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
        return collective._gather(tensor.contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.collective.reduce(gradient, "sum")[ctx.collective.rank], None


def _operation_named(op: object) -> str:
    name = str(getattr(op, "name", op)).lower()  # torch.distributed.ReduceOp members have a name
    if name not in _OPERATIONS:
        raise ConfigurationError(f"op={op!r} is not a known reduction. {suggest(name, _OPERATIONS)}")
    return _OPERATIONS[name]


@lru_cache(maxsize=1024)
def _tag_for(name: str, arguments: tuple[object, ...]) -> int:
    return zlib.crc32(repr((name, arguments)).encode()) >> 1


def _is_dense_cpu(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided


def _is_small(tensor: Tensor) -> bool:
    return _is_dense_cpu(tensor) and 0 < tensor.nbytes <= _ENCLOSED_BYTES


def _padded(payload: Tensor, length: int) -> Tensor:
    return torch.nn.functional.pad(payload, (0, length - len(payload)))


def _is_numeric(value: object) -> bool:
    return isinstance(value, Tensor | int | float)


def _as_tensor(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return without_mesh(value)
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")


def _pickled(value: object) -> memoryview:
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_protocol=4)  # the default has no room for 4 GB, and writes bytes as text
    return buffer.getbuffer()


def _encode(value: object) -> Tensor:
    return torch.frombuffer(_pickled(value), dtype=torch.uint8)


@contextmanager
def as_contiguous(tensor: Tensor) -> Iterator[Tensor]:
    target = tensor.detach()
    dense = target.contiguous()
    yield dense
    if dense is not target:
        target.copy_(dense)
