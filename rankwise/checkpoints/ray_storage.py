"""A Ray Train run's storage, which may be any pyarrow file system, as a place for checkpoints."""

import posixpath
from typing import Any

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper

from rankwise.errors import CheckpointError

_PROTOCOL = "ray-train"


def run_storage() -> Any:
    import ray.train

    return ray.train.get_context().get_storage()


def url_of(path: str) -> str:
    """What a save or a load takes for a path in the run's storage."""
    from pyarrow.fs import FileType, LocalFileSystem

    storage = run_storage()
    if storage.storage_filesystem.get_file_info(storage.experiment_fs_path).type == FileType.NotFound:
        raise CheckpointError(
            f"this node does not have the run's folder, {storage.experiment_fs_path}. "
            "Give RunConfig a storage_path that all nodes share, such as a network file system or a bucket."
        )
    if isinstance(storage.storage_filesystem, LocalFileSystem):
        return path
    fsspec.register_implementation(_PROTOCOL, _RunFileSystem)  # a URL of its own would lose the credentials
    return f"{_PROTOCOL}://{path}"


class _RunFileSystem(ArrowFSWrapper):  # type: ignore[misc]
    cachable = False

    def __init__(self) -> None:
        super().__init__(run_storage().storage_filesystem)

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return posixpath.normpath(path.removeprefix(f"{_PROTOCOL}://"))

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
        """For a range that starts at 0, fsspec would seek in a stream that cannot."""
        return bytes(super().cat_file(path, start, end, seekable=True, **options))
