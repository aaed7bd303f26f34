"""One thread's time, divided among data, compute, waiting and saving by the host's clock."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import perf_counter

PHASES = ("compute", "data", "waiting", "saving")
COMPUTE, DATA, WAITING, SAVING = range(len(PHASES))
"""Of nested phases the later one counts: a collective in a loader is waiting, and one in a save is saving."""
Span = tuple[int, float, float]
"""A phase, its start and its end."""
_WORTH_ASKING_SECONDS = 500e-6


class Stopwatch:
    """Whatever is not marked as another phase is compute."""

    __slots__ = ("_outer", "_phase", "_since", "device_is_busy", "seconds", "spans")

    def __init__(self) -> None:
        self.seconds = [0.0] * len(PHASES)
        self.spans: deque[Span] | None = None
        self.device_is_busy: Callable[[], bool] | None = None
        """Where the host runs ahead of a device. A wait that ends before the device is out of work has cost nothing."""
        self._phase, self._since = COMPUTE, perf_counter()
        self._outer: list[int] = []

    def enter(self, phase: int) -> None:
        self._outer.append(self._phase)
        if phase > self._phase:
            self._turn_to(phase)

    def leave(self) -> None:
        if (phase := self._outer.pop()) != self._phase:
            self._turn_to(phase)

    def read(self) -> float:
        """Bring ``seconds`` up to now, and return the time."""
        self._turn_to(self._phase)
        return self._since

    def _turn_to(self, phase: int) -> None:
        ended, start, now = self._phase, self._since, perf_counter()
        self._phase, self._since = phase, now
        if ended:
            is_busy = self.device_is_busy
            if is_busy is not None and ended != SAVING and (now - start < _WORTH_ASKING_SECONDS or is_busy()):
                ended = COMPUTE
            elif self.spans is not None:
                self.spans.append((ended, start, now))
        self.seconds[ended] += now - start
