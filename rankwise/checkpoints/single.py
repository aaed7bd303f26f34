"""The default format: one file, as ``torch.save`` writes it."""

import pickle
import re
import shlex
import zipfile
from typing import IO, Any

import torch

from rankwise.checkpoints.failures import MissingCheckpointError
from rankwise.checkpoints.files import Location, replacing
from rankwise.errors import CheckpointError

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF"
_CONVERT_DEEPSPEED = (
    "import sys; from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict as "
    "convert; convert(*sys.argv[1:])"
)


def write(checkpoint: dict[str, Any], target: Location) -> None:
    with replacing(target) as stream:
        torch.save(checkpoint, stream)


def read(source: Location, *, weights_only: bool | None) -> Any:
    if not source.exists():
        raise MissingCheckpointError(
            "there is no such file. Check the path; on several nodes, it must be in storage that all of them see."
        )
    if source.is_directory():
        raise CheckpointError(_describe_directory(source))
    with source.open("rb") as stream:
        return load(stream, weights_only=weights_only)


def peek(source: Location, weights_only: bool) -> Any:
    """The checkpoint with its tensors on the meta device, which torch does not read."""
    with source.open("rb") as stream:
        return load(stream, weights_only=weights_only, device="meta")


def load(stream: IO[bytes], *, weights_only: bool | None, device: str = "cpu") -> Any:
    try:
        return torch.load(stream, map_location=device, weights_only=weights_only)
    except Exception as error:
        if (cause := _diagnose(stream, error)) is None:
            raise
        raise CheckpointError(cause) from error


def _diagnose(stream: IO[bytes], error: Exception) -> str | None:
    stream.seek(0)
    start = stream.read(len(_LEGACY_MAGIC))
    if not start:
        return "the file is empty. Use an earlier checkpoint."
    if _ZIP_MAGIC.startswith(start[: len(_ZIP_MAGIC)]):
        if not zipfile.is_zipfile(stream):
            return (
                f"the file is truncated: it stops after {stream.seek(0, 2):,} bytes, before its index. "
                "Copy it again, or use an earlier checkpoint."
            )
        with zipfile.ZipFile(stream) as archive:
            if not any(name.endswith("data.pkl") for name in archive.namelist()):
                return "it is a zip archive that torch.save did not write. Unpack it, or pass a .ckpt file."
    elif start != _LEGACY_MAGIC:
        return f"torch.save did not write this file (it starts with {start!r}). Pass a .ckpt file."
    if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
        return (
            f"it holds a {found[1]}, and loading that can run code. If you trust the file, pass weights_only=False, "
            "or allow the class with torch.serialization.add_safe_globals."
        )
    return None


def _describe_directory(source: Location) -> str:
    names = source.names()
    folder, file = shlex.quote(source.path), shlex.quote(f"{source.path}.single.ckpt")
    if "latest" in names:
        return (
            "it is a directory from Lightning's own DeepSpeed strategy. Convert it, then load the weights with "
            f"load_from_checkpoint:\n  python -c {shlex.quote(_CONVERT_DEEPSPEED)} {folder} {file}"
        )
    if "meta.pt" in names:
        return (
            "it is a sharded directory from one of Lightning's own strategies. Convert it to one file first.\n"
            "From FSDPStrategy:\n"
            f"  python -m lightning.pytorch.utilities.consolidate_checkpoint {folder} --output_file {file}\n"
            "From ModelParallelStrategy, to load the weights with load_from_checkpoint:\n"
            f"  python -m lightning.fabric.utilities.consolidate_checkpoint {folder} --output_file {file}"
        )
    inside = sorted(name for name in names if name.endswith(".ckpt"))
    hint = f"Did you mean {(source / inside[-1]).path!r}?" if inside else "Pass the checkpoint's own path."
    return f"it is a directory, but not a sharded rankwise checkpoint. {hint}"
