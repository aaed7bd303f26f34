"""A sharded checkpoint's ``.metadata``: torch's index of the tensors, followed by their checksums and its own.

torch stops reading at the end of its pickle. With everything in one file, one rename replaces it all.
"""

from __future__ import annotations

import io
import json
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex
from xxhash import xxh3_64_hexdigest

from rankwise.checkpoints.failures import REMEDY, DamagedCheckpointError
from rankwise.checkpoints.files import INDEX, Location

_SEPARATOR = b"\nrankwise xxh3\n"
_DIGEST_BYTES = 16


@dataclass(frozen=True)
class StoredTensor:
    """``length`` bytes of ``file``, as ``torch.save`` writes one tensor."""

    file: str
    offset: int
    length: int
    shape: torch.Size
    dtype: torch.dtype
    checksum: str | None
    """None in format 1."""


TensorIndex = dict[str, StoredTensor]


def encode(index: TensorIndex) -> bytes:
    # torch's converters want the planner's data.
    metadata = dcp.Metadata({}, planner_data={key: (key,) for key in index}, storage_data={})
    for key, stored in index.items():
        corner = torch.Size([0] * len(stored.shape))
        metadata.state_dict_metadata[key] = dcp.TensorStorageMetadata(
            dcp.metadata.TensorProperties(dtype=stored.dtype),
            stored.shape,
            [dcp.ChunkStorageMetadata(corner, stored.shape)],
        )
        metadata.storage_data[MetadataIndex(key, corner, 0)] = _StorageInfo(stored.file, stored.offset, stored.length)
    checksums = json.dumps({key: stored.checksum for key, stored in index.items()})
    body = pickle.dumps(metadata, protocol=4) + _SEPARATOR + checksums.encode()
    return body + xxh3_64_hexdigest(body).encode()


def read(folder: Location) -> TensorIndex:
    with (folder / INDEX).open("rb") as stream:
        content = stream.read()
    try:
        return _decode(content)
    except Exception as error:  # unpickling damaged bytes can raise anything
        raise DamagedCheckpointError(f"its {INDEX} is truncated or damaged ({error}). {REMEDY}") from error


def _decode(content: bytes) -> TensorIndex:
    pickled, checksums = content, {}
    if _SEPARATOR in content:
        body = content[:-_DIGEST_BYTES]
        if xxh3_64_hexdigest(body).encode() != content[-_DIGEST_BYTES:]:
            raise ValueError("its checksum does not match")
        pickled, _, listed = body.rpartition(_SEPARATOR)
        checksums = json.loads(listed)
    metadata = _IndexUnpickler(stream := io.BytesIO(pickled)).load()
    if stream.read(1):
        raise ValueError("its checksums cannot be found")
    index = {}
    for place, where in metadata.storage_data.items():
        tensor = metadata.state_dict_metadata[place.fqn]
        index[place.fqn] = StoredTensor(
            where.relative_path,
            where.offset,
            where.length,
            tensor.size,
            tensor.properties.dtype,
            checksums.get(place.fqn),
        )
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
