"""Checksums of tensors, at the speed of the device's memory."""

import ctypes
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

_ROW = 4093  # odd, so that flipping every sign changes a row's sum
_WORDS = {1: torch.uint8, 2: torch.int16}


@torch.no_grad()
def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """One for each tensor, of its bits. The host waits for a device once."""
    summaries = [_summary(tensor) for tensor in tensors]
    for device in {each.device for each in summaries if not each.is_cpu}:
        places = [index for index, each in enumerate(summaries) if each.device == device]
        parts = [summaries[index] for index in places]
        for index, part in zip(places, torch.cat(parts).cpu().split([len(each) for each in parts]), strict=True):
            summaries[index] = part
    return [zlib.crc32(ctypes.string_at(each.data_ptr(), len(each))) for each in summaries]


def has_plain_values(tensor: Tensor) -> bool:
    """Whether ``checksums`` can read it: not sparse, quantized, lazy, on the meta device, or spread over ranks."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
        return False
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def _summary(tensor: Tensor) -> Tensor:
    """Bytes: of a large tensor, those of its row and column sums. Integer sums wrap, so their order does not matter."""
    values = tensor.detach()
    if not (values.is_cpu or values.is_cuda):  # a compiling device would build a program for each shape
        values = values.cpu()
    if not values.numel():
        return values.new_empty(0, dtype=torch.uint8)
    flat = values.resolve_conj().contiguous().as_strided((values.numel(),), (1,))
    words = flat.view(_WORDS.get(flat.itemsize, torch.int32))
    if (count := len(words) // _ROW) > 2:
        rows = words[: count * _ROW].view(count, _ROW)
        words = torch.cat([rows.sum(0, dtype=words.dtype), rows.sum(1, dtype=words.dtype), words[count * _ROW :]])
    return words.view(torch.uint8)
