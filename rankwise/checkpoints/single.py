"""The default format: one file, as ``torch.save`` writes it."""

import pickle
import re
import shlex
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any

import torch

from rankwise.checkpoints import archive, layout
from rankwise.checkpoints.archive import Archive
from rankwise.checkpoints.deferred import leaves, rewrite
from rankwise.checkpoints.failures import REMEDY, DamagedCheckpointError, MissingCheckpointError
from rankwise.checkpoints.files import Location, PathLike, prepare_to_replace, remove_replaced, replacing
from rankwise.checkpoints.scratch import Scratch, is_plain
from rankwise.clusters.base import Layout
from rankwise.errors import CheckpointError

_FIRST_HEADER_BYTES = 512
_SMALLEST_MAPPED_BYTES = 2**20
_LEGACY_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF"
_CONVERT_DEEPSPEED = (
    "import sys; from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict as "
    "convert; convert(*sys.argv[1:])"
)
_ZIP_READER_ERROR = re.compile("PytorchStreamReader|PyTorchStreamReader|inline_container|record size|endianness")


class UntrustedCheckpointError(CheckpointError):
    """It holds objects that ``weights_only`` does not load."""


def write(checkpoint: dict[str, Any], target: Location, job: Layout | None = None) -> None:
    prepare_to_replace(target, job)
    with replacing(target, job) as stream:
        archive.save(checkpoint, stream)
    remove_replaced(target)


def read(source: Location, *, weights_only: bool | None, mapped: bool = False) -> tuple[Any, str | None]:
    """The file's checked content, and its identity. A file from before torch 1.6 has neither checksums nor identity."""
    with _opened(source) as (stream, records):
        if records is None:
            return load(stream, weights_only=weights_only), None
        try:
            with _explaining():
                if mapped and sum(record.file_size for record in records.records) >= _SMALLEST_MAPPED_BYTES:
                    checkpoint, damaged = _load_mapped(records, weights_only)
                else:
                    checkpoint, damaged = records.load(weights_only=weights_only)
        except (RuntimeError, ValueError) as error:  # damage may be what made torch fail
            if isinstance(error, CheckpointError) or not (damaged := records.damaged(records.records)):
                raise
        if damaged:
            raise DamagedCheckpointError(describe_damage(_names(records, damaged, weights_only)))
        return checkpoint, records.identity


def _load_mapped(records: Archive, weights_only: bool | None) -> tuple[Any, list[zipfile.ZipInfo]]:
    """From the file itself or else, as for an object store, from copies in the temporary folder."""

    def place(storage: torch.UntypedStorage, _: str) -> torch.UntypedStorage:
        return scratch.common_copy(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)).untyped_storage()

    with Scratch() as scratch:
        if (found := records.map(weights_only=weights_only)) is not None:
            return rewrite(partial(_apart_from_file, scratch), found[0]), found[1]
        try:
            return records.load(weights_only=weights_only, place=place)
        except RuntimeError as error:
            if "Callable map_location" not in str(error):  # torch's refusal, for tensors of a class of their own
                raise
    return records.load(weights_only=weights_only)


def _apart_from_file(scratch: Scratch, path: str, leaf: object) -> object:
    """Engines copy weights and moments. Hooks may keep the rest, and use it when the file has been overwritten."""
    is_engines = path.partition(".")[0] in (layout.WEIGHTS, layout.OPTIMIZERS) and "_extra_state" not in path
    if is_plain(leaf) and not (leaf.ndim and is_engines):
        leaf.data = scratch.common_copy(leaf)
    return leaf


def peek(source: Location, *, weights_only: bool | None) -> Any:
    """The checkpoint with its tensors on the meta device, which torch does not read."""
    try:
        with _opened(source) as (_, records), _explaining():
            if records is not None:
                return records.peek(weights_only=weights_only)
    except (CheckpointError, OSError):
        raise
    except Exception:  # some kinds of tensor have no meta form
        pass
    return read(source, weights_only=weights_only)[0]


def verify(source: Location, *, weights_only: bool | None) -> list[str] | None:
    """What is damaged, found in bounded memory. None if the file has no checksums."""
    with _opened(source) as (_, records):
        if records is None or not records.has_crcs:
            return None
        return _names(records, records.damaged(records.records), weights_only)


def check(source: Location) -> str | None:
    """For a file that somebody else will load: raise if it is damaged, and return its identity."""
    if damaged := verify(source, weights_only=True):
        raise DamagedCheckpointError(describe_damage(damaged))
    with _opened(source) as (_, records):
        return None if records is None else records.identity


def is_torch_archive(path: PathLike) -> bool:
    """Whether ``path`` is a file that starts as ``torch.save``'s do. A plugin's paths and files may be anything."""
    with suppress(OSError, ValueError, ImportError), Location.of(path).open("rb") as stream:
        start = stream.read(_FIRST_HEADER_BYTES)
        return start.startswith(archive.MAGIC) and b"/data.pkl" in start
    return False


def offset_of(tensor: torch.Tensor) -> int | None:
    """Where in the file the values are of a tensor that ``peek`` gave."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None) if is_plain and tensor.numel() else None


def describe_damage(parts: list[str], *, most: int = 3) -> str:
    more = f" and {len(parts) - most} more" if len(parts) > most else ""
    return f"it is damaged: the checksum does not match for {', '.join(parts[:most])}{more}. {REMEDY}"


def load(stream: IO[bytes], *, weights_only: bool | None, device: str = "cpu") -> Any:
    stream.seek(0)
    with _explaining():
        return torch.load(stream, map_location=device, weights_only=weights_only)


@contextmanager
def _opened(source: Location) -> Iterator[tuple[IO[bytes], Archive | None]]:
    """The file and its records, once it is safe to unpickle."""
    if not source.exists():
        raise MissingCheckpointError(
            "there is no such file. Check the path; on several nodes, it must be in storage that all of them see."
        )
    if source.is_directory():
        raise DamagedCheckpointError(_describe_directory(source))
    with source.open("rb") as stream:
        start = stream.read(len(_LEGACY_MAGIC))
        if not start:
            raise DamagedCheckpointError("the file is empty. Use an earlier checkpoint.")
        if archive.MAGIC.startswith(start[: len(archive.MAGIC)]):
            yield stream, _records_of(stream)
        elif start == _LEGACY_MAGIC:
            yield stream, None
        else:
            raise DamagedCheckpointError(
                f"its start is damaged, or torch.save did not write it (it starts with {start!r}). Pass a .ckpt file."
            )


def _records_of(stream: IO[bytes]) -> Archive:
    try:
        records = Archive(stream)
    except DamagedCheckpointError as error:
        if "not a zip file" not in str(error):  # zipfile's words for a missing end record
            raise
        raise DamagedCheckpointError(
            f"the file is truncated, or its end is damaged: its {stream.seek(0, 2):,} bytes hold no index. {REMEDY}"
        ) from error
    pickles = [record for record in records.records if record.filename.endswith("data.pkl")]
    if not pickles:
        raise DamagedCheckpointError(
            "it is a zip archive that torch.save did not write. Unpack it, or pass a .ckpt file."
        )
    if records.damaged(pickles):
        raise DamagedCheckpointError(describe_damage(["the names and values around its tensors (data.pkl)"]))
    return records


def _names(records: Archive, damaged: list[zipfile.ZipInfo], weights_only: bool | None) -> list[str]:
    names: dict[zipfile.ZipInfo | None, str] = {}
    with suppress(Exception):  # the damage may be in what torch needs for this, and the record's own name will do
        for path, leaf in leaves(records.peek(weights_only=weights_only)) if damaged else ():
            if isinstance(leaf, torch.Tensor) and (offset := offset_of(leaf)):
                names.setdefault(records.record_at(offset), f"the tensor {path}")
    return [names.get(record, f"the record {record.filename}") for record in damaged]


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        if not (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise
        raise UntrustedCheckpointError(
            f"it holds a {found[1]}, and loading that can run code. If you trust the file, pass weights_only=False, "
            "or allow the class with torch.serialization.add_safe_globals."
        ) from error
    except (RuntimeError, ValueError) as error:
        if not _ZIP_READER_ERROR.search(str(error)):
            raise
        raise DamagedCheckpointError(f"it is damaged ({str(error).partition('. ')[0]}). {REMEDY}") from error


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
