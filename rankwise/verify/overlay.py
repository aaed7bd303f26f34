"""Copy on write: a script reads the real files, and what it writes, moves or deletes changes only a copy.

It covers what goes through Python, and the native writers that training scripts commonly use. An overlay mount would
cover everything, but needs Linux and a privilege that containers often lack.
"""

import builtins
import io
import os
import pathlib
import shutil
from functools import partial
from os import lstat
from typing import Any, TypeVar

import torch

from rankwise.verify.patching import Call, around, on_import

FilePath = str | bytes | os.PathLike[str]
File = FilePath | int
"""An integer is a descriptor."""
F = TypeVar("F", bound=File)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Overlay:
    def __init__(self, copies: pathlib.Path, untouched: list[str]) -> None:
        self._copies = str(copies)
        self._untouched = tuple(os.path.join(os.path.abspath(folder), "") for folder in untouched)
        self._deleted: set[str] = set()
        self._opened: dict[int, str] = {}

    def install(self) -> None:
        kinds: list[tuple[Call, str]] = [
            (self._read, "stat lstat access readlink scandir chdir listxattr getxattr"),
            (self._list, "listdir"),
            (self._open_descriptor, "open"),
            (self._change, "chmod utime truncate setxattr mkdir"),
            (self._delete, "remove unlink rmdir"),
            (self._move, "rename replace link"),
            (self._link, "symlink"),
        ]
        wrappers = {name: wrapper for wrapper, names in kinds for name in names.split()}
        for name in wrappers.keys() & vars(os).keys():
            around(os, name, wrappers[name])
        for owner in (builtins, io):
            around(owner, "open", self._open)
        if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10's holds the functions as they were
            vars(accessor).update({name: vars(os)[name] for name in wrappers.keys() & dir(accessor)}, open=io.open)
        around(shutil, "rmtree", self._delete)
        around(torch, "save", partial(self._write_natively, "f"))
        around(torch, "load", lambda load, f, *args, **kwargs: load(self._for_reading(f), *args, **kwargs))
        for name in ("sqlite3", "sqlite3.dbapi2"):
            on_import(name, lambda module: around(module, "connect", self._connect))
        serialize = partial(self._write_natively, "filename")
        on_import("safetensors.torch", lambda module: around(module, "serialize_file", serialize))

    def _whole(self, path: F, options: dict[str, Any]) -> F | str:
        folder = self._opened.get(options.get("dir_fd", -1))
        return path if folder is None or isinstance(path, int) else os.path.join(folder, os.fsdecode(path))

    def _copy_of(self, path: object) -> str | None:
        """None for what is no path of the user's, such as a descriptor."""
        if not isinstance(path, str | bytes | os.PathLike) or not os.fsdecode(path):
            return None
        real = os.path.abspath(os.fsdecode(path))
        return None if f"{real}/".startswith(self._untouched) else self._copies + real

    def _for_reading(self, path: File) -> File:
        if isinstance(path, int) or (copy := self._copy_of(path)) is None:
            return path
        if copy in self._deleted:
            return copy
        return copy if _exists(copy) and not (os.path.isdir(copy) and _exists(path)) else path

    def _for_writing(self, path: File, *, keep: bool = False) -> File:
        if isinstance(path, int) or (copy := self._copy_of(path)) is None:
            return path
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if keep and not _exists(copy) and os.path.isfile(path):
            shutil.copyfile(path, copy)
        elif keep and not _exists(copy) and os.path.isdir(path):
            os.mkdir(copy)  # without its contents, which may be a run's checkpoints
        return copy

    def _open(self, call: Call, file: File, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") is None:  # an opener goes through os.open
            reads = set(mode).isdisjoint("wxa+")
            file = self._for_reading(file) if reads else self._for_writing(file, keep="w" not in mode)
        return call(file, mode, *args, **kwargs)

    def _open_descriptor(self, call: Call, path: FilePath, flags: int, *args: Any, **kwargs: Any) -> int:
        path = self._whole(path, kwargs)
        used = self._for_writing(path, keep=not flags & os.O_TRUNC) if flags & _WRITING else self._for_reading(path)
        descriptor: int = call(used, flags, *args, **kwargs)
        self._opened[descriptor] = os.path.abspath(os.fsdecode(path))
        return descriptor

    def _read(self, call: Call, path: File = ".", *args: Any, **kwargs: Any) -> Any:
        return call(self._for_reading(self._whole(path, kwargs)), *args, **kwargs)

    def _list(self, call: Call, path: File = ".") -> list[Any]:
        names, copy = call(self._for_reading(path)), self._copy_of(path)
        return list(dict.fromkeys([*names, *(call(copy) if copy and _exists(copy) else ())]))

    def _change(self, call: Call, path: File, *args: Any, **kwargs: Any) -> None:
        """The copy of what exists is made first, so ``mkdir`` fails on it as it would on the real one."""
        call(self._for_writing(self._whole(path, kwargs), keep=True), *args, **kwargs)

    def _delete(self, call: Call, path: File, *args: Any, **kwargs: Any) -> None:
        copy = self._copy_of(path := self._whole(path, kwargs))
        if copy is None or _exists(copy) or not os.path.lexists(path):
            call(copy or path, *args, **kwargs)
        if copy is not None:
            self._deleted.add(copy)

    def _move(self, call: Call, src: FilePath, dst: FilePath, **kwargs: Any) -> None:
        copy = self._copy_of(src)
        call(self._for_writing(src, keep=True), self._for_writing(dst), **kwargs)
        if call.__name__ != "link" and copy is not None:
            self._deleted.add(copy)

    def _link(self, call: Call, src: str, dst: str, *args: Any, **kwargs: Any) -> None:
        target = os.path.join(os.path.dirname(os.path.abspath(dst)), src)
        call(self._for_reading(target), self._for_writing(dst), *args, **kwargs)

    def _write_natively(self, keyword: str, call: Call, *args: Any, **kwargs: Any) -> Any:
        """For a function whose second argument is the path."""
        if keyword in kwargs:
            return call(*args, **kwargs | {keyword: self._for_writing(kwargs[keyword])})
        return call(args[0], self._for_writing(args[1]), *args[2:], **kwargs)

    def _connect(self, call: Call, database: FilePath, *args: Any, **kwargs: Any) -> Any:
        is_file = not str(database).startswith((":memory:", "file:"))
        return call(self._for_writing(database, keep=True) if is_file else database, *args, **kwargs)


def _exists(path: FilePath) -> bool:
    """On the disk itself: this ``lstat`` was imported before the patch."""
    try:
        lstat(path)
    except OSError:
        return False
    return True
