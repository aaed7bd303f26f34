"""The sharded format: a torch.distributed.checkpoint directory, whose index is replaced last.

rankwise.json                       the format version
.metadata                           torch's index of every tensor
save-1a2b3c4d/rank0/__0_0.distcp    the tensors that one rank wrote in that save
"""

from __future__ import annotations

import io
import json
import pickle
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import _fsspec_filesystem

from rankwise.checkpoints import layout, single
from rankwise.checkpoints.deferred import Deferred, rewrite
from rankwise.checkpoints.files import DRAFT_PREFIX, MARKER, Location, replacing
from rankwise.checkpoints.snapshot import OUTLINE, REFERENCE
from rankwise.errors import CheckpointError

INDEX = ".metadata"
SAVE_PREFIX = "save-"


def begin(root: Location, save: str) -> None:
    for marker in (root / MARKER, root / save / MARKER):  # the second shows the ranks that they share this storage
        with replacing(marker) as stream:
            stream.write(json.dumps({"version": layout.FORMAT_VERSION}).encode())


def part_of(root: Location, save: str, rank: int) -> Location:
    return root / save / f"rank{rank}"


def write_part(part: Location, tensors: dict[str, Tensor]) -> None:
    """Write one rank's tensors, then their index. These are the steps of ``dcp.save``, less its collectives."""
    writer = _on(part, dcp.FileSystemWriter(part.path, sync_files=part.is_local, per_thread_copy_ahead=0))
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(tensors, is_coordinator=True)
    writer.set_up_storage_writer(True)
    plans, index = planner.create_global_plan([writer.prepare_local_plan(planner.create_local_plan())])
    results = writer.write_data(planner.finish_plan(writer.prepare_global_plan(plans)[0]), planner).wait()
    _write_index(part, replace(index, storage_data={result.index: result.storage_data for result in results}))


def commit(root: Location, save: str, ranks: int) -> None:
    """Join the ranks' indices. The moment that the result takes its name, the directory holds the new checkpoint."""
    joined = dcp.Metadata({}, storage_data={})
    for rank in range(ranks):
        index = _read_index(part_of(root, save, rank))
        joined.state_dict_metadata.update(index.state_dict_metadata)
        for key, stored in index.storage_data.items():
            joined.storage_data[key] = replace(stored, relative_path=f"{save}/rank{rank}/{stored.relative_path}")
    joined.planner_data = {key: (key,) for key in joined.state_dict_metadata}  # torch's converters want it
    (root / save).sync()
    _write_index(root, joined)


def remove_unused_saves(root: Location) -> None:
    """Delete the saves that the index does not point to: older ones, and those that failed or were killed."""
    with suppress(OSError, CheckpointError):
        stored = _read_index(root).storage_data.values() if (root / INDEX).exists() else ()
        used = {each.relative_path.partition("/")[0] for each in stored}
        for name in root.names():
            if name.startswith((SAVE_PREFIX, DRAFT_PREFIX)) and name not in used:
                (root / name).remove()


def read(root: Location, *, weights_only: bool | None) -> Any:
    """The checkpoint's dict. Weights and optimizer state stay in storage until they are used."""
    with (root / MARKER).open("rb") as stream:
        try:
            layout.check_version(json.load(stream)["version"])
        except (ValueError, KeyError, TypeError) as error:
            raise CheckpointError(f"its {MARKER} is damaged. Copy it again, or use an earlier checkpoint.") from error
    index = _read_index(root)
    _check_sizes(root, index)
    reader = _on(root, dcp.FileSystemReader(root.path))
    reader.set_up_storage_reader(index, True)

    def allocate_and_read(key: str, into: Tensor | None = None) -> Tensor:
        stored: Any = index.state_dict_metadata[key]
        tensor = torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu") if into is None else into
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner({key: tensor}, index)
        reader.read_data(planner.create_local_plan(), planner).wait()
        return tensor

    def resolve(path: str, leaf: Any) -> Any:
        if not (isinstance(leaf, str) and leaf.startswith(REFERENCE)):
            return leaf
        key = leaf.removeprefix(REFERENCE)
        if path.partition(".")[0] not in (layout.WEIGHTS, layout.OPTIMIZERS):
            return allocate_and_read(key)  # a hook may keep it for longer than the directory lasts
        stored: Any = index.state_dict_metadata[key]
        return Deferred.of(key, stored.size, stored.properties.dtype, partial(allocate_and_read, key))

    outline = bytearray(index.state_dict_metadata[OUTLINE].size.numel())  # type: ignore[union-attr]
    allocate_and_read(OUTLINE, torch.frombuffer(outline, dtype=torch.uint8))
    return rewrite(resolve, single.load(io.BytesIO(outline), weights_only=weights_only))


def _check_sizes(root: Location, index: dcp.Metadata) -> None:
    needed: dict[str, int] = {}
    for stored in index.storage_data.values():
        needed[stored.relative_path] = max(needed.get(stored.relative_path, 0), stored.offset + stored.length)
    for name, size in needed.items():
        try:
            found = root.fs.size((root / name).path)
        except FileNotFoundError:
            found = None
        if found is None or found < size:
            problem = "missing" if found is None else f"truncated, with {found:,} of {size:,} bytes"
            raise CheckpointError(
                f"its file {name} is {problem}. Copy the whole directory again, or use an earlier checkpoint."
            )


def _on(location: Location, storage: Any) -> Any:
    """torch's reader or writer, on the location's file system. Its own fsspec classes lose a chained URL's options."""
    if not location.is_local:
        storage.fs = _fsspec_filesystem.FileSystem()
        storage.fs.fs, storage.path = location.fs, location.path
    return storage


def _write_index(folder: Location, index: dcp.Metadata) -> None:
    with replacing(folder / INDEX) as stream:
        pickle.dump(index, stream, protocol=4)


def _read_index(folder: Location) -> dcp.Metadata:
    if not (folder / INDEX).exists():
        raise CheckpointError(
            f"it has no {INDEX}: its save never finished, or a copy left out hidden files. Use an earlier checkpoint."
        )
    with (folder / INDEX).open("rb") as stream:
        try:
            index: dcp.Metadata = _IndexUnpickler(stream).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise CheckpointError(
                f"its {INDEX} is truncated or damaged ({error}). Copy it again, or use an earlier checkpoint."
            ) from error
    return index


class _IndexUnpickler(pickle.Unpickler):
    """torch keeps the index as a pickle. Allowing only what an index holds keeps ``weights_only`` meaningful."""

    _ALLOWED = (
        ("torch", "Size"),
        ("torch.serialization", "_get_layout"),
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
        *(
            ("torch.distributed.checkpoint.metadata", name)
            for name in (
                "ChunkStorageMetadata",
                "Metadata",
                "MetadataIndex",
                "TensorProperties",
                "TensorStorageMetadata",
                "_MEM_FORMAT_ENCODING",
            )
        ),
    )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self._ALLOWED or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")
