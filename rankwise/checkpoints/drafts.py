"""Names for what is still being written. A name says who writes, so that only a dead writer's files are deleted.

Locks cannot tell that: object stores have none, and those of some cluster file systems hold on one node only.
"""

import os
import re
import secrets
import socket
import time
import zlib
from contextlib import suppress
from pathlib import Path

from rankwise.clusters.base import Layout

PREFIX = ".rankwise-"
_SUFFIX = ".partial"
TOKEN = re.compile(
    r"[0-9a-f]{8}-(?P<machine>[0-9a-f]{8})-(?P<pid>\d{1,9})-(?P<job>[0-9a-f]{8})-(?P<requeues>\d+)-(?P<began>\d+)"
)
_LONGEST_SAVE_SECONDS = 24 * 3600


def new_token(layout: Layout | None) -> str:
    requeues = layout.requeues if layout else 0
    return f"{secrets.token_hex(4)}-{_machine()}-{os.getpid()}-{_job(layout)}-{requeues}-{int(time.time())}"


def name_of(token: str) -> str:
    return f"{PREFIX}{token}{_SUFFIX}"


def discarded_name() -> str:
    """A name that counts as abandoned from the start."""
    return name_of(f"{new_token(None).rpartition('-')[0]}-0")


def is_abandoned(name: str, layout: Layout | None) -> bool:
    """Whether ``name`` is a draft whose process has ended, whose job was requeued since, or that is a day old."""
    writer = TOKEN.fullmatch(name.removeprefix(PREFIX).removesuffix(_SUFFIX))
    if writer is None or name != name_of(writer[0]):
        return False
    if layout and layout.job_id and writer["job"] == _job(layout) and int(writer["requeues"]) < layout.requeues:
        return True
    if writer["machine"] == _machine() and not _is_running(int(writer["pid"])):
        return True
    return time.time() - int(writer["began"]) > _LONGEST_SAVE_SECONDS


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _machine() -> str:
    """The same wherever process ids mean the same. Containers and cloned machines may share a host name."""
    facts = socket.gethostname()
    with suppress(OSError):  # Linux only
        facts += os.readlink("/proc/self/ns/pid") + Path("/proc/sys/kernel/random/boot_id").read_text()
    return _short(facts)


def _job(layout: Layout | None) -> str:
    return _short((layout.job_id if layout else None) or "")


def _short(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"
