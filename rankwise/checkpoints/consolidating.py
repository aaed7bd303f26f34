"""Turning a checkpoint into one file of another format, with one tensor in memory at a time."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import IO, Any

import torch
from torch import Tensor

from rankwise.checkpoints import layout, single, storage
from rankwise.checkpoints.deferred import Deferred, fetch_all
from rankwise.checkpoints.failures import reported
from rankwise.checkpoints.files import Location, PathLike, prepare_to_replace, replacing
from rankwise.checkpoints.scratch import Scratch, bytes_of, is_plain
from rankwise.errors import CheckpointError

_SAFETENSORS_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}


def consolidate(source: PathLike, target: PathLike, *, weights_only: bool = True, prefix: str = "") -> None:
    """Write a sharded checkpoint as a single one or, if ``target`` ends in .safetensors, any checkpoint's weights.

    Those are the weights under the submodule ``prefix``, named as that module names them.
    """
    as_safetensors = os.fspath(target).endswith(".safetensors")
    with reported("save", target):
        file = Location.of(target)
        if file.is_directory() or os.path.basename(target) in ("", ".", ".."):
            example = os.path.join(target, "model.ckpt")
            raise CheckpointError(f"that is a directory. Pass the name of the file to write, such as {example!r}.")
        if prefix and not as_safetensors:
            raise CheckpointError("--prefix picks weights for a .safetensors file. Drop it, or name the file so.")
    with reported("load", source), Scratch() as scratch:
        folder = Location.of(source)
        if folder.exists() and not folder.is_directory() and not as_safetensors:
            raise CheckpointError(
                "it is a single file already. Pass a sharded checkpoint's directory, or write a .safetensors file."
            )
        checkpoint = storage.read(source, weights_only=weights_only, mapped=True).checkpoint
        layout.check(checkpoint, layout.WEIGHTS if as_safetensors else layout.OURS)
        content = _weights(checkpoint, prefix) if as_safetensors else fetch_all(checkpoint, scratch.copy)
    with reported("save", target):
        if as_safetensors:
            prepare_to_replace(file, None)
            with replacing(file) as stream:
                _write_safetensors(content, stream)
        else:
            single.write(content, file)


def _weights(checkpoint: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
    start, entries = prefix and f"{prefix.removesuffix('.')}.", checkpoint[layout.WEIGHTS]
    weights = {name.removeprefix(start): value for name, value in entries.items() if name.startswith(start)}
    if not weights:
        known = ", ".join(dict.fromkeys(name.partition(".")[0] for name in entries)) or "nothing"
        raise CheckpointError(f"it has no weights under {start!r}. Their names start with {known}.")
    for name, value in weights.items():
        if not (isinstance(value, Deferred) or is_plain(value)) or value.dtype not in _SAFETENSORS_DTYPES:
            raise CheckpointError(
                f"its {start}{name} is no dense tensor of a dtype that safetensors has. Pick a submodule without it, "
                "with --prefix, or write a .ckpt file."
            )
    return weights


def _write_safetensors(weights: Mapping[str, Tensor], stream: IO[bytes]) -> None:
    """The library's own writer takes all tensors at once. The widest dtypes come first, which keeps all aligned."""
    names = sorted(weights, key=lambda name: -weights[name].element_size())
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        weight = weights[name]
        start, end = end, end + weight.numel() * weight.element_size()
        header[name] = {"dtype": _SAFETENSORS_DTYPES[weight.dtype], "shape": weight.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        with bytes_of(fetch_all(weights[name])) as values:
            stream.write(values)
