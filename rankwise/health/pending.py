"""The collectives that this process has queued and that have not finished, from torch's flight recorder.

NCCL's calls, and any with ``async_op=True``, return once they are queued. No stack shows them after that.
"""

import json
import math
import time
import zlib
from collections.abc import Callable
from itertools import islice

import torch

_RECORDERS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")  # the first is only in builds that have NCCL
_OF_ONE_SIZE = ("all_reduce", "broadcast")
_MOST = 32


class PendingCollectives:
    def __init__(self) -> None:
        c10d = torch._C._distributed_c10d
        self._recorders: list[Callable[[bool, bool], bytes]] = [
            getattr(c10d, n) for n in _RECORDERS if hasattr(c10d, n)
        ]
        self._progress: object = None
        self._calls: dict[str, tuple[str, float]] = {}

    def read(self) -> dict[str, str]:
        """The oldest, as in "nccl:all_reduce of 4 values", under a key that other ranks' matching call has too."""
        try:
            progress = [json.loads(dump(False, True)).get("pg_status", {}) for dump in self._recorders]
            if progress != self._progress:  # the entries take tens of milliseconds, so only if they can tell more
                self._progress, self._calls = progress, {}
                for dump, groups in zip(self._recorders, progress, strict=True):
                    if behind := {group for group, status in groups.items() if _is_behind(status)}:
                        self._collect(dump(True, True), behind)
        except (LookupError, RuntimeError, TypeError, ValueError):  # torch does not promise the format
            return {}
        # A call that the transport has given up on stays in the record.
        live = ((key, call) for key, (call, deadline) in self._calls.items() if time.time() < deadline)
        return dict(islice(live, _MOST))

    def _collect(self, dumped: bytes, groups: set[str]) -> None:
        record = json.loads(dumped)
        for entry in record.get("entries", ()):
            if entry["retired"] or entry["is_p2p"] or str(entry["pg_id"]) not in groups:
                continue
            group, call = entry["process_group"][0], entry["profiling_name"]
            if call.endswith(tuple(f":{name}" for name in _OF_ONE_SIZE)):
                call += f" of {sum(map(math.prod, entry['input_sizes']))} values"
            # The parts of a split group may have one name.
            members = zlib.crc32(str(record.get("pg_config", {}).get(group, {}).get("ranks")).encode())
            deadline = entry["time_created_ns"] / 1e9 + entry["timeout_ms"] / 1e3
            self._calls.setdefault(f"{group} {members} {entry['collective_seq_id']}", (call, deadline))


def _is_behind(status: dict[str, str]) -> bool:
    return status["last_completed_collective"] != status["last_enqueued_collective"]
