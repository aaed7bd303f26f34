"""A local folder and an object store in which any change can meet a full disk, or be the process's last."""

import errno
import io
import os
import threading
from contextlib import ExitStack, contextmanager
from typing import ClassVar
from unittest import mock

import fsspec

from rankwise.checkpoints import files


class Killed(Exception):
    """From the kill on, every change to storage raises this. So no handler can clean up, as after SIGKILL."""


class Faults:
    """Counts changes to storage. The one numbered ``kill`` is cut short, and those in ``full`` get no space."""

    def __init__(self, kill=None, full=()):
        self._kill, self._full = kill, full
        self._lock = threading.Lock()
        self.changes = 0
        self.killed = self.was_full = False

    def change(self, *, takes_space, cut_short=lambda: None):
        with self._lock:
            if self.killed:
                raise Killed
            number, self.changes = self.changes, self.changes + 1
            if number == self._kill:
                self.killed = True
                cut_short()
                raise Killed
            if takes_space and number in self._full:
                self.was_full = True
                cut_short()
                raise OSError(errno.ENOSPC, "No space left on device")

    @contextmanager
    def injected(self):
        def counted(call, takes_space):
            return lambda *args, **kwargs: (self.change(takes_space=takes_space), call(*args, **kwargs))[1]

        def open_file(path, mode):
            if mode == "rb":
                return open(path, mode)
            self.change(takes_space=True)
            return io.BufferedWriter(_File(path, self))

        with ExitStack() as stack:
            for name in ("mkdir", "rename", "replace", "remove", "unlink", "rmdir"):
                call = counted(getattr(os, name), takes_space=name in ("mkdir", "rename", "replace"))
                stack.enter_context(mock.patch.object(os, name, call))
            # A killed process loses nothing that it had written, so the wait for the disk would show nothing.
            stack.enter_context(mock.patch.object(os, "fsync", counted(lambda _: None, takes_space=True)))
            stack.enter_context(mock.patch.object(files, "open", open_file, create=True))
            stack.enter_context(mock.patch.object(ObjectStore, "faults", self))
            try:
                yield
            finally:
                for thread in threading.enumerate():
                    if thread.name == "rankwise-checkpoint":
                        thread.join()


class _File(io.FileIO):
    def __init__(self, path, faults):
        super().__init__(path, "w")
        self._faults = faults

    def write(self, data):
        self._faults.change(takes_space=True, cut_short=lambda: io.FileIO.write(self, data[: len(data) // 2]))
        return super().write(data)


class ObjectStore(fsspec.AbstractFileSystem):
    """Like S3: keys, but no directories and no rename. An object appears when its stream closes, however that came."""

    protocol = "objects"
    objects: ClassVar[dict[str, bytes]] = {}
    faults = Faults()

    def put_object(self, path, content):
        self.faults.change(takes_space=True)
        self.objects[path] = content

    def _open(self, path, mode="rb", **_):
        return io.BytesIO(self.cat_file(path)) if mode == "rb" else _Upload(self, path)

    def cat_file(self, path, start=None, end=None, **_):
        try:
            return self.objects[self._strip_protocol(path)][start:end]
        except KeyError:
            raise FileNotFoundError(path) from None

    def cp_file(self, path1, path2, **_):
        self.put_object(self._strip_protocol(path2), self.cat_file(path1))

    def _rm(self, path):
        self.faults.change(takes_space=False)
        self.objects.pop(self._strip_protocol(path), None)

    def info(self, path, **_):
        path = self._strip_protocol(path)
        if (content := self.objects.get(path)) is not None:
            return {"name": path, "size": len(content), "type": "file"}
        if any(key.startswith(f"{path}/") for key in list(self.objects)):
            return {"name": path, "size": 0, "type": "directory"}
        raise FileNotFoundError(path)

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        inside = [key.removeprefix(f"{path}/") for key in list(self.objects) if key.startswith(f"{path}/")]
        names = sorted({f"{path}/{key.partition('/')[0]}" for key in inside}) or [self.info(path)["name"]]
        return [self.info(name) for name in names] if detail else names


class _Upload(io.BytesIO):
    def __init__(self, store, path):
        super().__init__()
        self._store, self._path = store, path

    def close(self):
        if not self.closed:
            content = self.getvalue()
            super().close()
            self._store.put_object(self._path, content)


fsspec.register_implementation("objects", ObjectStore, clobber=True)
