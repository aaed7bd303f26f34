"""Local and fsspec paths, written so that a name never holds half a checkpoint."""

from __future__ import annotations

import os
import posixpath
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from rankwise.errors import CheckpointError

PathLike = str | os.PathLike[str]
DRAFT_PREFIX = ".rankwise-"
MARKER = "rankwise.json"
"""The file that tells a sharded checkpoint from any other directory."""


@dataclass(frozen=True)
class Location:
    """A path on a file system. Local ones are absolute, so a later change of directory does not move them."""

    fs: Any
    path: str

    @classmethod
    def of(cls, path: PathLike) -> Location:
        text = os.fspath(path)
        if not text:
            raise CheckpointError("the path is empty. Pass a file name.")
        if "://" not in text:  # fsspec would take "::" in a local name for a chain of URLs
            return cls(LocalFileSystem(), os.path.abspath(os.path.expanduser(text)))
        fs, inner = url_to_fs(text)
        return cls(fs, inner.rstrip("/"))

    def __truediv__(self, name: str) -> Location:
        return Location(self.fs, posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return Location(self.fs, posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    def exists(self) -> bool:
        self.fs.invalidate_cache()  # other ranks write here too
        return bool(self.fs.exists(self.path))

    def is_directory(self) -> bool:
        return self.exists() and bool(self.fs.isdir(self.path))

    def names(self) -> list[str]:
        self.fs.invalidate_cache()
        return [posixpath.basename(entry.rstrip("/")) for entry in self.fs.ls(self.path, detail=False)]

    def open(self, mode: str) -> IO[bytes]:
        stream: IO[bytes] = open(self.path, mode) if self.is_local else self.fs.open(self.path, mode)  # noqa: SIM115
        return stream

    def make_directory(self) -> None:
        self.fs.makedirs(self.path, exist_ok=True)

    def sync(self) -> None:
        """Make a directory's entries survive a power cut."""
        if self.is_local:
            with suppress(OSError):  # some network file systems cannot sync a directory
                descriptor = os.open(self.path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def remove(self) -> None:
        if self.is_link or (self.is_local and os.path.isfile(self.path)):
            os.remove(self.path)
        elif self.is_local and self.exists():
            hidden = self.draft()  # so that a kill leaves no half-deleted directory under a checkpoint's name
            os.rename(self.path, hidden.path)
            shutil.rmtree(hidden.path)
        elif self.exists():
            self.fs.rm(self.path, recursive=True)

    def draft(self) -> Location:
        """A new hidden name beside this one."""
        return self.parent / f"{self._draft_prefix}{secrets.token_hex(4)}.partial"

    def remove_drafts(self) -> None:
        """Delete what killed saves to this path have left."""
        with suppress(OSError):
            for name in self.parent.names():
                if name.startswith(self._draft_prefix):
                    (self.parent / name).remove()

    @property
    def _draft_prefix(self) -> str:
        return f"{DRAFT_PREFIX}{zlib.crc32(os.fsencode(self.name)):08x}-"  # the name may be the longest allowed


def check_replaceable(target: Location) -> None:
    names = target.names() if target.is_directory() and not target.is_link else []
    if MARKER not in names and not all(name.startswith(DRAFT_PREFIX) for name in names):
        raise CheckpointError(
            "a directory that is not a sharded rankwise checkpoint has that name, and saving would delete what it "
            "holds. Choose another path."
        )


@contextmanager
def replacing(target: Location) -> Iterator[IO[bytes]]:
    """A stream whose content takes the name ``target`` once it is whole and in storage."""
    check_replaceable(target)
    target.parent.make_directory()
    target.remove_drafts()
    draft = target.draft()
    try:
        with draft.open("wb") as stream:
            yield stream
            if draft.is_local:
                stream.flush()
                os.fsync(stream.fileno())
        publish(draft, target)
    except BaseException:
        with suppress(Exception):
            draft.remove()
        raise


def publish(draft: Location, target: Location) -> None:
    """Give a finished file or local directory its name."""
    # No rename swaps a file for a directory, so a change of format takes two, with the old one kept in between.
    aside = None
    if (target.exists() or target.is_link) and (draft.is_directory() or (target.is_directory() and not target.is_link)):
        aside = target.parent / f"{target.name}.previous-{secrets.token_hex(4)}"
        _move(target, aside)
    _move(draft, target)
    target.parent.sync()
    if aside is not None:
        aside.remove()


def _move(source: Location, target: Location) -> None:
    if source.is_local:
        os.replace(source.path, target.path)
    else:
        source.fs.mv(source.path, target.path, recursive=source.is_directory())
