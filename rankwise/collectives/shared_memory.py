"""Reduce, gather, scatter and broadcast of CPU tensors among the ranks of one host, without TCP."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from zlib import crc32

import torch
from torch import Tensor

from rankwise.collectives.base import COMBINE, Collective
from rankwise.collectives.segment import Segment
from rankwise.errors import RankwiseError

_MAX_SLOT_BYTES = 2**20  # small enough to stay in cache between its writer and its readers
_MAX_TOTAL_BYTES = 64 * 2**20
_HEADER_BYTES = 64
_KINDS = {kind: number for number, kind in enumerate((*COMBINE, "gather", "scatter", "broadcast", "numbers"))}
_DTYPES = {dtype: crc32(str(dtype).encode()) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_MOST_NUMBERS = 512  # of all ranks together, beyond which torch adds them faster than Python
_NUMBER_FOLDS: dict[str, Callable[[Iterable[Any]], Any]] = {"sum": sum, "max": max}
_NUMBER_FORMATS = {torch.float64: "d", torch.int32: "i"}


class SharedMemory:
    """Each rank has two slots, used in turn: one may be refilled only after a later meeting, when all have read it.

    Every rank combines the slots in rank order, or copies one rank's result, so all get the same bits.
    ``on_mismatch`` is called, and must raise, on every rank when they turn out to be in different collectives.
    """

    def __init__(self, segment: Segment, slot_bytes: int, on_mismatch: Callable[[], object]) -> None:
        self.segment = segment
        self._rank, self._size = segment.rank, segment.size
        self._slot_bytes = slot_bytes
        # Below this every rank reads all slots, which spares a meeting.
        self._direct_below_bytes = min(2**17 if self._size == 2 else 2**15, slot_bytes)
        self._on_mismatch = on_mismatch
        self._turn = 0
        self._unfinished = False
        headers = 2 * self._size * _HEADER_BYTES
        self._headers = segment.payload[:headers].cast("q")
        self._slots = segment.payload[headers:]
        with torch.inference_mode(False):
            self._bytes = torch.frombuffer(self._slots, dtype=torch.uint8).view(2, self._size, slot_bytes)
        self._views: dict[tuple[int, torch.dtype, torch.Size], tuple[Tensor, ...]] = {}

    @classmethod
    def open(cls, peers: Collective, timeout: float, on_mismatch: Callable[[], object]) -> SharedMemory | None:
        """Collective: None on every rank unless all are on one host and could map the segment."""
        slot_bytes = min(_MAX_SLOT_BYTES, _MAX_TOTAL_BYTES // (2 * peers.size) // 64 * 64)
        segment = Segment.open(peers, 2 * peers.size * (_HEADER_BYTES + slot_bytes), timeout)
        return None if segment is None else cls(segment, slot_bytes, on_mismatch)

    @staticmethod
    def carries(tensor: Tensor) -> bool:
        return type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided

    def all_reduce(self, tensor: Tensor, op: str, *, tag: int = 0, divisor: int = 1) -> None:
        """Reduce a contiguous tensor in place, and divide it by ``divisor``."""
        if divisor != 1 and tensor.dtype is torch.float16:  # the sum might overflow
            tensor, divisor = tensor.detach().div_(divisor), 1
        for part, slots in self._rounds(self._parts(tensor)):
            if part.nbytes >= self._direct_below_bytes:
                self._reduce_by_shares(part, slots, op, divisor, _signature(tag, op, tensor))
                continue
            slots[self._rank].copy_(part)
            self._meet(_signature(tag, op, tensor))
            _fold(COMBINE[op], slots, part, divisor)

    def _reduce_by_shares(self, part: Tensor, slots: Sequence[Tensor], op: str, divisor: int, signature: int) -> None:
        """Each rank reduces one share of ``part``, and copies the rest from those who have."""
        rank, size = self._rank, self._size
        own, first, second, sent = (each.tensor_split(size) for each in (part, *slots[:2], slots[rank]))
        others = [each for each in range(size) if each != rank]
        for each in others:
            _copy(own[each], sent[each])
        self._meet(signature)
        start = sum(share.numel() for share in own[:rank])
        shares = [own[rank] if each == rank else slots[each][start : start + own[rank].numel()] for each in range(size)]
        results = (second[0], *first[1:])  # each replaces a share that its rank has just read, and has in its cache
        total, copy = (own[rank], results[rank]) if rank < 2 else (results[rank], own[rank])
        _fold(COMBINE[op], shares, total, divisor)
        _copy(total, copy)
        self.segment.meet()
        for each in others:
            _copy(results[each], own[each])

    def holds_numbers(self, count: int) -> bool:
        return count * self._size <= _MOST_NUMBERS and 8 * count <= self._slot_bytes

    def reduce_numbers(self, numbers: Sequence[float], op: str, dtype: torch.dtype, *, tag: int = 0) -> list[Any]:
        """Making a tensor of a few numbers, and reading it, would take longer than exchanging them."""
        self._begin()
        self._turn ^= 1
        layout = f"{len(numbers)}{_NUMBER_FORMATS[dtype]}"
        starts = range(0, len(self._slots), self._slot_bytes)[self._turn * self._size :][: self._size]
        struct.pack_into(layout, self._slots, starts[self._rank], *numbers)
        self._meet(hash((tag, _KINDS["numbers"], _KINDS[op], _DTYPES[dtype], len(numbers))))
        rows = [struct.unpack_from(layout, self._slots, start) for start in starts]
        self._unfinished = False
        return list(map(_NUMBER_FOLDS[op], zip(*rows, strict=True)))

    def reduce_scatter(self, tensor: Tensor, out: Tensor, *, tag: int = 0, divisor: int = 1) -> None:
        """Sum a contiguous tensor of one chunk a rank, and write this rank's to ``out``, which may be that chunk."""
        width = self._slot_bytes // (self._size * tensor.element_size())
        rounds = self._rounds(tensor.detach().view(self._size, out.numel()).split(width, 1))
        for (part, slots), own in zip(rounds, out.detach().view(-1).split(width), strict=True):
            _divide(part, divisor, slots[self._rank])
            self._meet(_signature(tag, "scatter", tensor))
            _fold(torch.add, [slot[self._rank] for slot in slots], own)

    def all_gather(self, tensor: Tensor, out: Tensor | None = None, *, tag: int = 0) -> Tensor:
        """Every rank's contiguous tensor, stacked. It may be this rank's row of ``out`` already."""
        if out is None:
            out = torch.empty((self._size, *tensor.shape), dtype=tensor.dtype, device="cpu")
        rows, start = out.detach().view(self._size, tensor.numel()), 0
        for part, slots in self._rounds(self._parts(tensor.view(-1))):
            slots[self._rank].copy_(part)
            self._meet(_signature(tag, "gather", tensor))
            end = start + part.numel()
            for row, slot in zip(rows[:, start:end].unbind(), slots, strict=True):
                row.copy_(slot)
            start = end
        return out

    def broadcast(self, tensor: Tensor, src: int, *, tag: int = 0) -> None:
        for part, slots in self._rounds(self._parts(tensor)):
            if self._rank == src:
                slots[src].copy_(part)
            self._meet(_signature(tag, "broadcast", tensor, src))
            if self._rank != src:
                part.copy_(slots[src])

    def _parts(self, tensor: Tensor) -> Sequence[Tensor]:
        """Flat parts that fit a slot. A small tensor keeps its shape, since a view costs as much as its sum."""
        if tensor.requires_grad:
            tensor = tensor.detach()
        if tensor.nbytes < self._direct_below_bytes:
            return (tensor,)
        return torch.split(tensor.view(-1), self._slot_bytes // tensor.element_size())

    def _begin(self) -> None:
        if self._unfinished:  # this rank is a meeting behind the others, and would read stale slots
            raise RankwiseError(
                f"An exception, such as Ctrl-C or torch refusing a dtype, interrupted an earlier collective on rank "
                f"{self._rank}, so the ranks may be out of step. Let such an exception end the job, or pass "
                "shared_memory=False: gloo finishes a collective before it raises one."
            )
        self._unfinished = True

    def _rounds(self, parts: Iterable[Tensor]) -> Iterator[tuple[Tensor, tuple[Tensor, ...]]]:
        """Each part, and every rank's next slot in its shape."""
        self._begin()
        for part in parts:
            self._turn ^= 1
            key = (self._turn, part.dtype, part.shape)
            if key not in self._views:
                if len(self._views) > 256:
                    self._views.clear()
                with torch.inference_mode(False):
                    slots = self._bytes[self._turn].view(part.dtype)[:, : part.numel()]
                    self._views[key] = tuple(slot.view(part.shape) for slot in slots)
            yield part, self._views[key]
        self._unfinished = False

    def _meet(self, signature: int) -> None:
        stride = _HEADER_BYTES // 8
        first = self._turn * self._size * stride
        self._headers[first + self._rank * stride] = signature
        self.segment.meet()
        if self._headers[first : first + self._size * stride : stride].tolist().count(signature) < self._size:
            self._unfinished = False  # all ranks leave at this meeting
            self._on_mismatch()


def _signature(tag: int, kind: str, tensor: Tensor, src: int = 0) -> int:
    return hash((tag, _KINDS[kind], _DTYPES[tensor.dtype], tensor.numel(), src))  # of ints: the same anywhere


def _copy(source: Tensor, out: Tensor) -> None:
    """Between contiguous tensors. On one thread memmove is faster: it need not fetch the lines that it overwrites."""
    if torch.get_num_threads() > 1 or source.is_complex() or source._is_zerotensor():  # not what their memory holds
        out.copy_(source)
    else:
        ctypes.memmove(out.data_ptr(), source.data_ptr(), source.nbytes)


def _divide(part: Tensor, divisor: int, out: Tensor) -> None:
    if divisor == 1:
        out.copy_(part)
    else:
        torch.div(part, divisor, out=out)


def _fold(combine: Callable[..., Tensor], parts: Sequence[Tensor], out: Tensor, divisor: int = 1) -> None:
    combine(parts[0], parts[1], out=out)
    for part in parts[2:]:
        combine(out, part, out=out)
    if divisor != 1:
        out.div_(divisor)
