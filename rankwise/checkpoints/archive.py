"""The checksums of the zip archive that ``torch.save`` writes.

Every record has a CRC-32, which ``torch.load`` ignores. Checking those makes a load from fast storage a third slower,
so we add an XXH3 of the large records as the archive's comment, which other readers pass over. Where it is absent or
does not match, the CRCs decide.
"""

from __future__ import annotations

import errno
import io
import os
import struct
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any, cast

import torch
from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_64_intdigest

from rankwise.checkpoints.failures import REMEDY, DamagedCheckpointError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

CHUNK_BYTES = 2**18
"""Hashing what is still in the processor's cache is five times as fast as hashing it later."""
MAGIC = b"PK\x03\x04"
_DIRECTORY_MAGIC = b"PK\x01\x02"
_END_MAGIC = b"PK\x05\x06"
_END_BYTES = 22
_LARGE_BYTES = 2**12
_COMMENT_PREFIX = b"rankwise xxh3 "
_FOLDER_ATTRIBUTE = 0x10
_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the two fields between it and the values
Place = str | Callable[[Any, str], Any]  # torch annotates a class of storage that it does not pass


def save(value: object, stream: IO[bytes]) -> None:
    writer = _Writer(stream)
    torch.save(value, cast(IO[bytes], writer))
    writer.finish()


def _comment(digests: Iterable[int]) -> bytes:
    return _COMMENT_PREFIX + xxh3_64_hexdigest(b"".join(each.to_bytes(8, "little") for each in digests)).encode()


class _Writer:
    """torch hands over each record in one piece, and last the end record, which holds the length of the comment."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._digests: list[int] = []
        self._held = b""

    def write(self, data: memoryview) -> int:
        if self._held:
            self._stream.write(self._held)
            self._held = b""
        if len(data) == _END_BYTES and data[:4] == _END_MAGIC:
            self._held = bytes(data)
            return len(data)
        if len(data) >= _LARGE_BYTES and data[:4] != _DIRECTORY_MAGIC:
            self._digests.append(xxh3_64_intdigest(data))
        return self._stream.write(data)

    def flush(self) -> None:
        pass

    def finish(self) -> None:
        if self._held:
            comment = _comment(self._digests)
            self._stream.write(self._held[:-2] + len(comment).to_bytes(2, "little") + comment)


class Archive:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        with _parsing():
            self._zip = zipfile.ZipFile(stream)
        self.records = sorted(
            (record for record in self._zip.infolist() if record.file_size), key=lambda record: record.header_offset
        )
        self._large = [record for record in self.records if record.file_size >= _LARGE_BYTES]
        self._small = [record for record in self.records if record.file_size < _LARGE_BYTES]
        self._starts = [record.header_offset for record in self.records]
        self._headers = {record.header_offset for record in self._zip.infolist()}
        self.has_crcs = any(record.CRC for record in self.records)  # torch can be told to leave them out
        self.has_digest = self._zip.comment.startswith(_COMMENT_PREFIX)
        if any(record.external_attr & _FOLDER_ATTRIBUTE for record in self.records):  # torch would fill in nothing
            raise DamagedCheckpointError(f"the file's table of contents is damaged. {REMEDY}")

    @property
    def identity(self) -> str:
        """The same for copies of one file."""
        contents = [(record.file_size, record.CRC) for record in self.records]
        return xxh3_64_hexdigest(repr(contents).encode() + self._zip.comment)

    def record_at(self, position: int) -> zipfile.ZipInfo | None:
        if position in self._headers:  # torch reads a header by itself, and it may be as long as the record before it
            return None
        following = bisect_right(self._starts, position - 1)
        return self.records[following - 1] if following else None

    def damaged(self, records: Iterable[zipfile.ZipInfo]) -> list[zipfile.ZipInfo]:
        """Those that fail their CRC. They are read a chunk at a time."""
        failed = []
        for record in records if self.has_crcs else ():
            try:
                with _parsing(), self._zip.open(record) as content:
                    while content.read(CHUNK_BYTES):
                        pass
            except DamagedCheckpointError:
                failed.append(record)
        return failed

    def map(self, *, weights_only: bool | None) -> tuple[Any, list[zipfile.ZipInfo]] | None:
        """As ``load``, with the tensors mapped from the file. None if it is not one that can be mapped."""
        if not isinstance(self._stream, io.BufferedReader) or any(record.compress_type for record in self.records):
            return None
        path = f"/proc/self/fd/{self._stream.fileno()}"  # its name may be another save's by now
        try:
            torch.UntypedStorage.from_file(path, False, os.path.getsize(path))
        except (OSError, RuntimeError):  # not Linux, or the kernel will not promise that much memory
            return None
        if self.has_digest and _comment(map(self._digest, self._large)) == self._zip.comment:
            damaged = self.damaged(self._small)
        elif self.has_digest and not self.has_crcs:
            return None  # load says why
        else:
            damaged = self.damaged(self.records)
        return None if damaged else torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True), damaged

    def _digest(self, record: zipfile.ZipInfo) -> int:
        with _parsing():
            self._stream.seek(record.header_offset)
            header = self._stream.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
            self._stream.seek(sum(_LOCAL_HEADER.unpack(header)), io.SEEK_CUR)
        digest, left = xxh3_64(), record.file_size
        while chunk := self._stream.read(min(left, CHUNK_BYTES)):
            digest.update(chunk)
            left -= len(chunk)
        return digest.intdigest()

    def load(self, *, weights_only: bool | None, place: Place = "cpu") -> tuple[Any, list[zipfile.ZipInfo]]:
        """What ``torch.load`` gives with that ``map_location``, and the records in it that are damaged."""
        if self.has_digest:
            value, sums = self._load(weights_only, place, digests=True)
            if _comment(sums.get(record, 0) for record in self._large) == self._zip.comment:
                return value, self._failing(self._small, sums)
            if not self.has_crcs:
                raise DamagedCheckpointError(f"a tensor in the file does not match its checksum. {REMEDY}")
            del value
        value, sums = self._load(weights_only, place, digests=False)
        return value, self._failing(self.records, sums)

    def peek(self, *, weights_only: bool | None) -> Any:
        """With tensors on the meta device, which torch does not read."""
        return self._load(weights_only, "meta", digests=False)[0]

    def _load(
        self, weights_only: bool | None, place: Place, *, digests: bool
    ) -> tuple[Any, dict[zipfile.ZipInfo, int]]:
        self._stream.seek(0)
        reader = _Reader(self._stream, self, digests=digests)
        try:
            return torch.load(cast(IO[bytes], reader), map_location=place, weights_only=weights_only), reader.sums
        finally:
            if reader.error is not None:
                raise reader.error

    def _failing(self, records: Iterable[zipfile.ZipInfo], crcs: dict[zipfile.ZipInfo, int]) -> list[zipfile.ZipInfo]:
        suspects = [record for record in records if self.has_crcs and crcs.get(record) != record.CRC]
        unseen = [record for record in suspects if record not in crcs]  # compressed, or of no use to this torch
        return [record for record in suspects if record in crcs] + self.damaged(unseen)


class _Reader(io.RawIOBase):
    """Takes the checksum of each record as torch reads it, so that what is checked is what is in memory."""

    def __init__(self, stream: IO[bytes], archive: Archive, *, digests: bool) -> None:
        self._stream: Any = stream  # IO does not declare readinto
        self._archive = archive
        self._digests = digests
        self.sums: dict[zipfile.ZipInfo, int] = {}
        self.error: BaseException | None = None
        """Kept from torch, which would report storage that does not answer as a corrupt file."""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._stream.seek(offset, whence))

    def tell(self) -> int:
        return int(self._stream.tell())

    def readinto(self, buffer: WriteableBuffer) -> int:
        if self.error is None:
            try:
                return self._fill(memoryview(buffer))
            except BaseException as error:
                self.error = error
        return 0

    def _fill(self, view: memoryview) -> int:
        record = self._archive.record_at(self._stream.tell())
        if record is None or record.file_size != len(view) or record.compress_type != zipfile.ZIP_STORED:
            return int(self._stream.readinto(view))
        digest = xxh3_64() if self._digests and len(view) >= _LARGE_BYTES else None
        crc = done = 0
        while done < len(view) and (count := self._stream.readinto(view[done : done + CHUNK_BYTES])):
            if digest is None:
                crc = zlib.crc32(view[done : done + count], crc)
            else:
                digest.update(view[done : done + count])
            done += count
        self.sums[record] = crc if digest is None else digest.intdigest()
        return done


@contextmanager
def _parsing() -> Iterator[None]:
    """Damage makes zipfile raise errors of many types. Those of the storage itself say nothing about the file."""
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, ValueError, RuntimeError, EOFError, OverflowError, OSError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # zipfile hides some behind its own
        if isinstance(cause, OSError) and cause.errno != errno.EINVAL:  # which is a seek to before the start
            raise cause from None
        raise DamagedCheckpointError(f"the file's table of contents is damaged ({error}). {REMEDY}") from error
