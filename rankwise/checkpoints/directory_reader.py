"""Reading the sharded format, a checked tensor at a time."""

from __future__ import annotations

import io
import json
import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_hexdigest

from rankwise.checkpoints import drafts, layout, single, tensor_index
from rankwise.checkpoints.archive import CHUNK_BYTES, Archive
from rankwise.checkpoints.deferred import Deferred, rewrite
from rankwise.checkpoints.failures import REMEDY, DamagedCheckpointError, UnfinishedCheckpointError
from rankwise.checkpoints.files import INDEX, MARKER, SAVE_PREFIX, Location
from rankwise.checkpoints.snapshot import OUTLINE, REFERENCE
from rankwise.checkpoints.tensor_index import StoredTensor
from rankwise.errors import CheckpointError

_REMOTE_CHUNK_BYTES = 2**25
_MOST_OPEN_FILES = 128


class DirectoryReader:
    """Keeps local files open, so that another job's save to the same path does not take them away."""

    def __init__(self, root: Location) -> None:
        self._root = root
        self._descriptors: dict[str, int] = {}
        weakref.finalize(self, _close, self._descriptors)
        _check_finished(root)
        try:
            _check_version(root)
        except DamagedCheckpointError:
            raise
        except CheckpointError as error:
            if self._is_of_a_known_version():  # the marker has no checksum, and 3 is one bit away from 2
                raise DamagedCheckpointError(
                    f"{error}\nHowever, its {MARKER} disagrees with its contents, so it may be damaged instead."
                ) from error
            raise
        self._open()

    def _is_of_a_known_version(self) -> bool:
        with suppress(Exception):  # a later format may differ in any way
            self._open()
            layout.check(self.read(weights_only=True, device="meta"), layout.OURS)
            return True
        return False

    def _open(self) -> None:
        root = self._root
        self.index = tensor_index.read(root)
        while problem := self._open_files():
            earlier, self.index = self.index, tensor_index.read(root)
            if self.index == earlier:
                raise DamagedCheckpointError(
                    f"{problem}. Copy the whole directory again, or use an earlier checkpoint."
                )

    @property
    def identity(self) -> str:
        """The same for copies of one directory. The files' names differ from save to save."""
        return xxh3_64_hexdigest(repr([(each.file, each.checksum) for each in self.index.values()]).encode())

    def read(self, *, weights_only: bool | None, device: str = "cpu") -> Any:
        """The checkpoint's dict. Weights and optimizer state stay in storage until they are used."""

        def resolve(path: str, leaf: object) -> object:
            if not (isinstance(leaf, str) and leaf.startswith(REFERENCE)):
                return leaf
            key = leaf.removeprefix(REFERENCE)
            if device != "meta" and path.partition(".")[0] not in (layout.WEIGHTS, layout.OPTIMIZERS):
                return self.tensor(key)  # a hook may keep it for longer than the directory lasts
            return Deferred.of(key, self.index[key].shape, self.index[key].dtype, partial(self.tensor, key))

        stored = self.tensor(OUTLINE)
        outline = io.BytesIO(bytes(stored.numel()))
        torch.frombuffer(outline.getbuffer(), dtype=torch.uint8).copy_(stored)
        del stored
        return rewrite(resolve, single.load(outline, weights_only=weights_only, device=device))

    def tensor(self, key: str) -> Tensor:
        content = io.BytesIO()
        if not self._is_whole(self.index[key], content):
            raise DamagedCheckpointError(single.describe_damage([self._name(key)]))
        tensor: Tensor = single.load(content, weights_only=True)
        return tensor

    def verify(self, share: int = 0, shares: int = 1) -> list[str]:
        """What is damaged among every ``shares``-th tensor."""
        return [self._name(key) for key in list(self.index)[share::shares] if not self._is_whole(self.index[key])]

    def _name(self, key: str) -> str:
        what = "the names and values around its tensors" if key == OUTLINE else f"the tensor {key}"
        return f"{what} in {self.index[key].file}"

    def _is_whole(self, stored: StoredTensor, copy: io.BytesIO | None = None) -> bool:
        if stored.checksum is None:
            copy = copy or io.BytesIO()
            copy.writelines(self._chunks(stored))
            return _passes_crcs(copy)
        digest = xxh3_64()
        for chunk in self._chunks(stored):
            digest.update(chunk)
            if copy is not None:
                copy.write(chunk)
        return digest.hexdigest() == stored.checksum

    def _chunks(self, stored: StoredTensor) -> Iterator[bytes]:
        file, end = self._root / stored.file, stored.offset + stored.length
        if not file.is_local:
            for start in range(stored.offset, end, _REMOTE_CHUNK_BYTES):
                yield file.fs.cat_file(file.path, start=start, end=min(start + _REMOTE_CHUNK_BYTES, end))
            return
        kept = self._descriptors.get(stored.file)
        descriptor = os.open(file.path, os.O_RDONLY) if kept is None else os.dup(kept)
        try:
            position = stored.offset
            while chunk := os.pread(descriptor, min(CHUNK_BYTES, end - position), position):
                position += len(chunk)
                yield chunk
        finally:
            os.close(descriptor)

    def _open_files(self) -> str | None:
        """What is wrong with the files' sizes, if anything."""
        _close(self._descriptors)
        needed: dict[str, int] = {}
        for stored in self.index.values():
            needed[stored.file] = max(needed.get(stored.file, 0), stored.offset + stored.length)
        for name, size in needed.items():
            file = self._root / name
            try:
                if file.is_local and len(needed) <= _MOST_OPEN_FILES:
                    self._descriptors[name] = os.open(file.path, os.O_RDONLY)
                    found = os.fstat(self._descriptors[name]).st_size
                else:
                    found = file.fs.size(file.path)
            except FileNotFoundError:
                return f"its file {name} is missing"
            if found < size:
                return f"its file {name} is truncated, with {found:,} of {size:,} bytes"
        return None


def _close(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


def _passes_crcs(content: io.BytesIO) -> bool:
    with suppress(DamagedCheckpointError):
        records = Archive(content)
        return not records.damaged(records.records)
    return False


def _check_finished(root: Location) -> None:
    if (root / INDEX).exists():
        return
    names = root.names()
    if any(name.startswith(drafts.PREFIX) for name in names) or not any(name.startswith(SAVE_PREFIX) for name in names):
        raise UnfinishedCheckpointError(
            f"it has no {INDEX}: its save was killed, or is still under way. Use an earlier checkpoint."
        )
    raise DamagedCheckpointError(
        f"it has no {INDEX}: its save never finished, or a copy left out hidden files. Use an earlier checkpoint."
    )


def _check_version(root: Location) -> None:
    with (root / MARKER).open("rb") as stream:
        try:
            layout.check_version(json.load(stream)["version"])
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpointError(f"its {MARKER} is damaged. {REMEDY}") from error
