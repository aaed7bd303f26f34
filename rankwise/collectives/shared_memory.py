"""Reduce, gather and broadcast of CPU tensors among the ranks of one host, without TCP."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from zlib import crc32

import torch
from torch import Tensor

from rankwise.collectives.base import Collective
from rankwise.collectives.segment import Segment
from rankwise.errors import RankwiseError

_MAX_SLOT_BYTES = 2**20  # small enough to stay in cache between its writer and its readers
_MAX_TOTAL_BYTES = 64 * 2**20
_HEADER_BYTES = 64
_COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}
_KINDS = {kind: number for number, kind in enumerate((*_COMBINE, "gather", "broadcast"))}
_DTYPES = {dtype: crc32(str(dtype).encode()) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_DIRECT_BELOW_BYTES = 2**15


class SharedMemory:
    """Each rank has two slots, used in turn: one may be refilled only after a later meeting, when all have read it.

    Every rank combines the slots in rank order, or copies one rank's result, so all get the same bits.
    ``on_mismatch`` is called, and must raise, on every rank when they turn out to be in different collectives.
    """

    def __init__(self, segment: Segment, slot_bytes: int, on_mismatch: Callable[[], object]) -> None:
        self.segment = segment
        self._rank, self._size = segment.rank, segment.size
        self._slot_bytes = slot_bytes
        self._on_mismatch = on_mismatch
        self._turn = 0
        self._unfinished = False
        headers = 2 * self._size * _HEADER_BYTES
        self._headers = segment.payload[:headers].cast("q")
        with torch.inference_mode(False):
            self._bytes = torch.frombuffer(segment.payload[headers:], dtype=torch.uint8).view(2, self._size, slot_bytes)
        self._views: dict[tuple[int, torch.dtype, int], tuple[Tensor, ...]] = {}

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
        """Reduce a contiguous tensor in place. Each rank's part is divided by ``divisor`` on the way in."""
        combine = _COMBINE[op]
        for part, slots in self._rounds(tensor):
            if divisor == 1:
                slots[self._rank].copy_(part)
            else:
                torch.div(part, divisor, out=slots[self._rank])
            self._meet(tag, op, tensor)
            if self._size == 2 or part.nbytes < _DIRECT_BELOW_BYTES:
                _fold(combine, slots, part)
                continue
            length = -(-len(part) // self._size)
            shares = [slot[self._rank * length : (self._rank + 1) * length] for slot in slots]
            _fold(combine, shares, shares[0])
            self.segment.meet()
            part.copy_(slots[0])

    def all_gather(self, tensor: Tensor, *, tag: int = 0) -> Tensor:
        stacked = torch.empty((self._size, tensor.numel()), dtype=tensor.dtype, device="cpu")
        start = 0
        for part, slots in self._rounds(tensor):
            slots[self._rank].copy_(part)
            self._meet(tag, "gather", tensor)
            for row, slot in zip(stacked[:, start : start + len(part)], slots, strict=True):
                row.copy_(slot)
            start += len(part)
        return stacked.view(self._size, *tensor.shape)

    def broadcast(self, tensor: Tensor, src: int, *, tag: int = 0) -> None:
        for part, slots in self._rounds(tensor):
            if self._rank == src:
                slots[src].copy_(part)
            self._meet(tag, "broadcast", tensor, src)
            if self._rank != src:
                part.copy_(slots[src])

    def _rounds(self, tensor: Tensor) -> Iterator[tuple[Tensor, tuple[Tensor, ...]]]:
        flat = tensor.detach().view(-1)
        fits = self._slot_bytes // tensor.element_size()
        if self._unfinished:  # this rank is a meeting behind the others, and would read stale slots
            raise RankwiseError(
                f"An exception, such as Ctrl-C or torch refusing a dtype, interrupted an earlier collective on rank "
                f"{self._rank}, so the ranks may be out of step. Let such an exception end the job, or pass "
                "shared_memory=False: gloo finishes a collective before it raises one."
            )
        self._unfinished = True
        for part in (flat,) if len(flat) <= fits else flat.split(fits):
            self._turn ^= 1
            key = (self._turn, part.dtype, len(part))
            if key not in self._views:
                if len(self._views) > 256:
                    self._views.clear()
                with torch.inference_mode(False):
                    self._views[key] = self._bytes[self._turn].view(part.dtype)[:, : len(part)].unbind()
            yield part, self._views[key]
        self._unfinished = False

    def _meet(self, tag: int, kind: str, tensor: Tensor, src: int = 0) -> None:
        signature = hash((tag, _KINDS[kind], _DTYPES[tensor.dtype], tensor.numel(), src))  # of ints: the same anywhere
        stride = _HEADER_BYTES // 8
        first = self._turn * self._size * stride
        self._headers[first + self._rank * stride] = signature
        self.segment.meet()
        if any(other != signature for other in self._headers[first : first + self._size * stride : stride]):
            self._unfinished = False  # all ranks leave at this meeting
            self._on_mismatch()


def _fold(combine: Callable[..., Tensor], parts: Sequence[Tensor], out: Tensor) -> None:
    combine(parts[0], parts[1], out=out)
    for part in parts[2:]:
        combine(out, part, out=out)
