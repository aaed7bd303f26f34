"""Local and fsspec paths, written so that a name never holds half a checkpoint."""

from __future__ import annotations

import glob
import os
import posixpath
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from rankwise.checkpoints import drafts
from rankwise.clusters.base import Layout
from rankwise.errors import CheckpointError

PathLike = str | os.PathLike[str]
MARKER = "rankwise.json"
"""The file that tells a sharded checkpoint from any other directory."""
INDEX = ".metadata"
"""The file that makes a sharded checkpoint whole."""
SAVE_PREFIX = "save-"
_ASIDE = ".previous-"


@dataclass(frozen=True)
class Location:
    """A path on a file system. Local ones are absolute, so a later change of directory does not move them.

    fsspec's ``rm``, ``mv`` and ``copy`` take brackets and stars for patterns, so such paths never reach them.
    """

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
        return self._type() is not None

    def is_directory(self) -> bool:
        return self._type() == "directory"

    def _type(self) -> str | None:
        """Raises if storage cannot say. fsspec's ``exists`` answers no, and a restart would pass a checkpoint over."""
        try:
            if self.is_local:
                return "directory" if stat.S_ISDIR(os.stat(self.path).st_mode) else "file"
            self.fs.invalidate_cache()  # other ranks write here too
            return str(self.fs.info(self.path)["type"])
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self) -> list[str]:
        """What the directory holds. Nothing if there is no such directory."""
        try:
            if self.is_local:
                return os.listdir(self.path)
            self.fs.invalidate_cache()
            entries = [entry.rstrip("/") for entry in self.fs.ls(self.path, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [posixpath.basename(entry) for entry in entries if entry != self.path]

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
        """Delete a file or directory, unless another job just has."""
        with suppress(FileNotFoundError):
            if self.is_link or not self.is_directory():
                self.fs.rm_file(self.path)
            elif self.is_local:
                hidden = self.parent / drafts.discarded_name()  # a kill must leave no half-deleted checkpoint
                os.rename(self.path, hidden.path)
                shutil.rmtree(hidden.path, ignore_errors=True)
            else:
                for name in sorted(self.names(), key=lambda name: (name != INDEX, name == MARKER)):
                    (self / name).remove()
                self.remove_if_empty()

    def remove_if_empty(self) -> None:
        with suppress(OSError):  # most object stores have no directories
            self.fs.rmdir(self.path)

    def remove_abandoned_drafts(self, layout: Layout | None) -> None:
        """Delete what killed saves have left in this directory."""
        with suppress(OSError):
            for name in self.names():
                if drafts.is_abandoned(name, layout):
                    with suppress(OSError):  # it may be another user's
                        (self / name).remove()

    def set_aside(self) -> list[Location]:
        """The checkpoints that had this name until a change of format was killed half-way."""
        pattern = re.escape(self.name + _ASIDE) + "[0-9a-f]{8}"
        return [self.parent / name for name in self.parent.names() if re.fullmatch(pattern, name)]


def is_checkpoint_directory(names: list[str]) -> bool:
    """Whether a directory with these entries is a sharded checkpoint, the start of one, or empty."""
    return MARKER in names or all(
        name.startswith(drafts.PREFIX) or drafts.TOKEN.fullmatch(name.removeprefix(SAVE_PREFIX)) for name in names
    )


def prepare_to_replace(target: Location, layout: Layout | None) -> None:
    # Twice, because a listing can miss entries while another job renames the directory and deletes it.
    if not (target.is_link or is_checkpoint_directory(target.names()) or is_checkpoint_directory(target.names())):
        raise CheckpointError(
            "a directory that is not a sharded rankwise checkpoint has that name, and saving would delete what it "
            "holds. Choose another path."
        )
    target.parent.make_directory()
    target.parent.remove_abandoned_drafts(layout)


@contextmanager
def writing(file: Location) -> Iterator[IO[bytes]]:
    """A stream whose content is in storage when the block ends."""
    with file.open("wb") as stream:
        yield stream
        if file.is_local:
            stream.flush()
            os.fsync(stream.fileno())


@contextmanager
def replacing(target: Location, layout: Layout | None = None) -> Iterator[IO[bytes]]:
    """A stream whose content takes the name ``target`` once it is whole and in storage."""
    draft = target.parent / drafts.name_of(drafts.new_token(layout))
    try:
        with writing(draft) as stream:
            yield stream
        publish(draft, target)
    except BaseException:
        with suppress(Exception):
            draft.remove()
        raise


def publish(draft: Location, target: Location) -> None:
    """Give a finished file or local directory its name. Raises ``OSError`` if both are directories that hold files."""
    # No rename swaps a file for a directory, so a change of format takes two, with the old one kept in between.
    if not target.is_local:
        if target.is_directory():
            _copy_remote(target, _aside(target))
            target.remove()
        _move_remote_file(draft, target)
        return
    while True:  # another job may fill the name again
        try:
            os.replace(draft.path, target.path)
            break
        except (IsADirectoryError, NotADirectoryError):
            with suppress(FileNotFoundError):
                os.rename(target.path, _aside(target).path)
    target.parent.sync()


def remove_replaced(target: Location) -> None:
    """Call it once ``target`` is whole."""
    with suppress(OSError):
        for aside in target.set_aside():
            aside.remove()


def _aside(target: Location) -> Location:
    return target.parent / f"{target.name}{_ASIDE}{secrets.token_hex(4)}"


def _move_remote_file(source: Location, target: Location) -> None:
    if glob.has_magic(source.path + target.path):
        with suppress(NotImplementedError):  # then it has a real rename, as SFTP has, which takes names as they are
            source.fs.cp_file(source.path, target.path)
            source.remove()
            return
    source.fs.mv(source.path, target.path)


def _copy_remote(source: Location, target: Location) -> None:
    if source.is_directory():
        target.make_directory()
        for name in sorted(source.names(), key=lambda name: name == INDEX):
            _copy_remote(source / name, target / name)
    else:
        with source.open("rb") as original, target.open("wb") as copy:
            shutil.copyfileobj(original, copy)
