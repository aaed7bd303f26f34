"""Writing the sharded format: a torch.distributed.checkpoint directory, whose index is replaced last.

rankwise.json                   the format version
.metadata                       the index of every tensor
save-TOKEN/rank0/__0_0.distcp   the tensors that one rank wrote in that save
.rankwise-TOKEN.partial         the claim of a save that is under way

Several jobs may save to one directory. A save's claim appears before its files, and goes once the index points to
them. So a save that has no claim, and that the index does not point to after that was seen, is of no more use.
"""

from __future__ import annotations

import errno
import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO, cast

import torch
from torch import Tensor
from xxhash import xxh3_64

from rankwise.checkpoints import drafts, files, tensor_index
from rankwise.checkpoints.files import INDEX, MARKER, SAVE_PREFIX, Location
from rankwise.checkpoints.layout import FORMAT_VERSION
from rankwise.checkpoints.tensor_index import StoredTensor, TensorIndex
from rankwise.clusters.base import Layout
from rankwise.errors import CheckpointError

_TENSORS = "__0_0.distcp"


@dataclass(frozen=True)
class DirectoryDraft:
    """One save to ``target``. Only rank zero calls its methods."""

    target: Location
    token: str
    layout: Layout

    @property
    def root(self) -> Location:
        """Object stores cannot rename a directory, so there the files go straight to their place."""
        return self.target.parent / drafts.name_of(self.token) if self.target.is_local else self.target

    @property
    def claim(self) -> Location:
        return self.root / drafts.name_of(self.token)

    @property
    def folder(self) -> Location:
        return self.root / (SAVE_PREFIX + self.token)

    def part(self, rank: int) -> Location:
        return self.folder / f"rank{rank}"

    def begin(self) -> None:
        target = self.target
        files.prepare_to_replace(target, self.layout)
        if not target.is_local and target.exists() and not target.is_directory():
            raise CheckpointError("a single file has that name, and remote storage cannot swap it. Choose another.")
        if not target.is_link:
            remove_unused_saves(target, self.layout)
        self.root.make_directory()
        self.claim.open("wb").close()

    def commit(self, ranks: int) -> None:
        """Join the ranks' indices. The moment that the result takes its name, the target holds the new checkpoint."""
        joined = {
            key: replace(stored, file=f"{self.folder.name}/rank{rank}/{stored.file}")
            for rank in range(ranks)
            for key, stored in tensor_index.read(self.part(rank)).items()
        }
        self.folder.sync()
        if not self.claim.exists():
            raise CheckpointError("another process deleted its files while they were being written. Save again.")
        marker = json.dumps({"version": FORMAT_VERSION}).encode()
        for name, content in ((MARKER, marker), (INDEX, tensor_index.encode(joined))):
            with files.replacing(self.root / name, self.layout) as stream:
                stream.write(content)
        if self.target.is_local:
            self._publish()
        with suppress(OSError):  # before we tidy up: a job that replaces this save meanwhile would spare it
            (self.target / self.claim.name).remove()
        self.discard()
        files.remove_replaced(self.target)

    def _publish(self) -> None:
        while self.folder.exists():
            try:
                files.publish(self.root, self.target)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
                # If the target goes away meanwhile, another job has removed it or changed its format. That is a
                # reason to start again or, once the tensors are in it, counts as happening after this save.
                with suppress(FileNotFoundError, NotADirectoryError):
                    self._move_into_target()

    def _move_into_target(self) -> None:
        (self.target / self.claim.name).open("wb").close()
        for name in (self.folder.name, MARKER, INDEX):
            os.replace((self.root / name).path, (self.target / name).path)
            self.target.sync()

    def discard(self) -> None:
        """Give up the claim, and delete whatever the target's index does not point to."""
        with suppress(OSError):
            if self.target.is_local:
                self.root.remove()
        if not self.target.is_link:
            remove_unused_saves(self.target, self.layout, ended=self.claim.name)


def write_part(part: Location, tensors: dict[str, Tensor], layout: Layout) -> None:
    """Write one rank's tensors as ``dcp.save`` would, then their index, which tells rank zero that they are whole."""
    part.make_directory()
    index: TensorIndex = {}
    offset = 0
    with files.writing(part / _TENSORS) as stream:
        for key, tensor in tensors.items():
            writer = _HashingWriter(stream)
            torch.save(tensor, cast(IO[bytes], writer))
            index[key] = StoredTensor(
                _TENSORS, offset, writer.length, tensor.shape, tensor.dtype, writer.digest.hexdigest()
            )
            offset += writer.length
    with files.replacing(part / INDEX, layout) as stream:
        stream.write(tensor_index.encode(index))


class _HashingWriter:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.digest = xxh3_64()
        self.length = 0

    def write(self, data: memoryview) -> int:
        self.digest.update(data)
        self.length += len(data)
        return self._stream.write(data)

    def flush(self) -> None:
        pass


def remove_unused_saves(root: Location, layout: Layout | None, *, ended: str | None = None) -> None:
    """Delete older saves, and those that failed or were killed. ``ended`` is a claim that no longer counts."""
    with suppress(OSError, CheckpointError):
        saves = [name for name in root.names() if name.startswith(SAVE_PREFIX)]
        names = root.names()  # after the saves were listed, so it has their claims
        if not files.is_checkpoint_directory(names):
            return
        void = [name for name in names if name == ended or drafts.is_abandoned(name, layout)]
        claims = set(names) - set(void)
        unclaimed = {name for name in saves if drafts.name_of(name.removeprefix(SAVE_PREFIX)) not in claims}
        if unclaimed and (root / INDEX).exists():
            unclaimed -= {stored.file.partition("/")[0] for stored in tensor_index.read(root).values()}
        # The claims go last. Without an index, they are what tells a killed save from a damaged checkpoint.
        for name in (*unclaimed, *void):
            (root / name).remove()
        if names and not root.is_local and root.names() in ([], [MARKER]):
            (root / MARKER).remove()
            root.remove_if_empty()


def remove(checkpoint: Location, layout: Layout | None) -> None:
    """Delete a checkpoint of either format, but not a save that another job has under way inside it."""
    if not checkpoint.is_local and (checkpoint / MARKER).exists():
        (checkpoint / INDEX).remove()
        remove_unused_saves(checkpoint, layout)
    else:
        checkpoint.remove()
