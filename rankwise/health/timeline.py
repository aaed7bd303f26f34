"""All ranks' steps and waits as one file in Chrome's trace format, which Perfetto opens."""

from __future__ import annotations

import json
import socket
import time
from collections import deque
from collections.abc import Iterator

from rankwise.checkpoints.files import Location, replacing
from rankwise.context import RankContext
from rankwise.diagnostics.activity import operation
from rankwise.diagnostics.stopwatch import PHASES, Span
from rankwise.errors import ConfigurationError
from rankwise.rank_zero import log

_MOST_SPANS = 500_000  # of all ranks together, which makes a file of some 50 MB


class Timeline:
    """Keeps the latest spans. A span's phase is negative for a step: it is that step's number."""

    def __init__(self, path: str, context: RankContext) -> None:
        self.spans: deque[Span] = deque(maxlen=_MOST_SPANS // context.world_size)
        self._path, self._context = path, context
        if context.rank == 0:
            try:
                (file := Location.of(path)).parent.make_directory()
                if file.is_directory():
                    raise IsADirectoryError("that is a directory")
            except OSError as error:
                raise ConfigurationError(
                    f"timeline={path!r} cannot be written: {error}. Name a file, such as 'timeline.json'."
                ) from error

    def write(self) -> None:
        """Collective. A launch without a step, such as a test after the fit, leaves the file as it is."""
        own = socket.gethostname(), time.time() - time.perf_counter(), list(self.spans)
        with operation("writing the timeline", sealed=True):
            ranks = self._context.world.gather_on_first(own)
        if self._context.rank != 0 or not any(phase < 0 for _, _, spans in ranks for phase, _, _ in spans):
            return
        try:
            with replacing(Location.of(self._path), self._context.layout) as stream:
                stream.write(json.dumps({"traceEvents": list(_events(ranks))}, separators=(",", ":")).encode())
        except OSError as error:  # raising would cost the caller the trained weights
            log.error("Could not write the timeline %r: %s", self._path, error)


def _events(ranks: list[tuple[str, float, list[Span]]]) -> Iterator[dict[str, object]]:
    origin = min(offset + start for _, offset, spans in ranks for _, start, _ in spans)
    for rank, (host, offset, spans) in enumerate(ranks):
        # Perfetto keeps process and thread 0 for the kernel, and shows a thread's number in one process only.
        process, steps, pauses = rank + 1, 2 * rank + 1, 2 * rank + 2
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": f"rank {rank} on {host}"}}
        for thread, name in ((steps, "steps"), (pauses, "not computing")):
            yield {"ph": "M", "name": "thread_name", "pid": process, "tid": thread, "args": {"name": name}}
        for phase, start, end in spans:
            begun, ended = (round(1e6 * (offset - origin + each)) for each in (start, end))
            event: dict[str, object] = {"ph": "X", "pid": process, "ts": max(0, begun), "dur": ended - begun}
            if phase < 0:
                yield event | {"name": "step", "tid": steps, "args": {"step": -phase}}
            else:
                yield event | {"name": PHASES[phase], "tid": pauses}
