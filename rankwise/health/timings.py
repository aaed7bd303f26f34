"""Where a job's time goes: each rank's account of its steps, which the ranks compare now and then."""

from __future__ import annotations

import copy
import math
import resource
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import sub
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypedDict, TypeVar, cast

import torch

from rankwise.collectives import Collective
from rankwise.collectives.rendezvous import Rendezvous
from rankwise.context import RankContext
from rankwise.diagnostics import activity
from rankwise.diagnostics.stopwatch import COMPUTE, DATA, PHASES, SAVING
from rankwise.health import bottlenecks
from rankwise.health.bottlenecks import Lag, RankTimes
from rankwise.health.timeline import Timeline
from rankwise.rank_zero import log

T = TypeVar("T")
Work = Callable[[Rendezvous], T]
# A window is the steps between two comparisons. It grows with the run, so that a short one is judged too.
_SHORTEST_WINDOW_SECONDS, _LONGEST_WINDOW_SECONDS = 0.25, 10.0
_SHORTEST_WINDOW_STEPS = 3
_KEPT_STEPS = 1024


class Figures(TypedDict):
    """``data``, ``compute``, ``waiting`` and ``saving`` are shares of ``seconds``, which begin after the first step."""

    steps: int
    samples: int
    seconds: float
    samples_per_second: float
    data: float
    compute: float
    waiting: float
    saving: float
    peak_memory: int


class RankFigures(Figures):
    rank: int
    host: str


class Timings(Figures):
    """The whole job's figures, and each rank's."""

    ranks: list[RankFigures]
    slow_ranks: list[int]
    advice: str | None


class _Timed(NamedTuple):
    result: object
    timings: Timings


class Timer:
    """A strategy's record of its latest launch that has taken a step."""

    def __init__(self) -> None:
        self.run: Run | None = None
        """During a launch."""
        self.final: Timings | None = None

    def __getstate__(self) -> dict[str, object]:
        return {"run": None, "final": self.final}

    def through(self, launch: Callable[[Work[object]], object], work: Work[T]) -> T:
        """``launch(work)``, after which a caller that is no rank has the timings too."""
        result = launch(partial(self._with_timings, work))
        if isinstance(result, _Timed):
            self.final, result = result.timings, result.result
        return cast(T, result)

    def _with_timings(self, work: Work[object], rendezvous: Rendezvous) -> object:
        result = work(rendezvous)
        return result if self.final is None else _Timed(result, self.final)

    @contextmanager
    def recording(self, context: RankContext) -> Iterator[None]:
        """Around a rank's work. Its end is collective only with a timeline."""
        if self.run is not None:  # a launch inside a launch
            self.run.join(context)
            yield
            return
        self.run = run = Run(context)
        try:
            yield
        finally:
            self.run = None
            run.close()
            if run.steps:
                self.final = run.timings()
        if run.timeline is not None and context.world.is_open:
            run.timeline.write()

    def end_step(self) -> None:
        if self.run is not None:
            self.run.end_step()

    def timings(self) -> Timings:
        if self.run is not None and self.run.steps:
            return self.run.timings()
        return copy.deepcopy(self.final) or {**_figures([RankTimes()]), "ranks": [], "slow_ranks": [], "advice": None}


class Run:
    """One rank's account of one launch. The first step compiles, allocates and starts workers, so it is not timed."""

    def __init__(self, context: RankContext) -> None:
        self.steps = 0
        self.latest_window: dict[str, float] = {}
        """The job's figures between the last two comparisons, for loggers."""
        self.timeline = None if context.options.timeline is None else Timeline(context.options.timeline, context)
        self._activity = activity.current()
        self._watch = watch = self._activity.stopwatch
        watch.spans = None if self.timeline is None else self.timeline.spans
        watch.device_is_busy = _gpu_is_busy if context.device.type == "cuda" else None
        self._step_ended = self._started = watch.read()
        self._at_start = self._at_step = self._at_window = tuple(watch.seconds)
        self._rows_before = self._rows = self._rows_at_start = self._activity.rows
        self._saves = 0
        self._work: deque[float] = deque(maxlen=_KEPT_STEPS)
        self._window_began, self._without_core = 0, 0.0
        self._due_step = self._due_time = math.inf
        self._stopped: RankTimes | None = None
        self._ranks: list[RankTimes] = []
        self._hosts: list[str] = []
        self._lags: dict[int, Lag] = {}
        self._slow: dict[int, Lag] = {}
        self.join(context)

    def join(self, context: RankContext) -> None:
        self._context = context
        context.control.meeting = self.compare

    def close(self) -> None:
        self._stopped = self._own()
        self._watch.spans = self._watch.device_is_busy = self._context.control.meeting = None

    def end_step(self) -> None:
        """Never communicates: rank zero calls a meeting through the next exchange of flags."""
        watch, before = self._watch, self._at_step
        now = watch.read()
        self._at_step = seconds = tuple(watch.seconds)
        self.steps += 1
        self._rows = self._activity.rows
        if watch.spans is not None:
            watch.spans.append((-self.steps, self._step_ended, now))
        self._step_ended = now
        if self.steps == 1:
            self._started, self._at_start, self._rows_at_start = now, seconds, self._rows
            self._begin_window()
            return
        self._work.append(seconds[COMPUTE] + seconds[DATA] - before[COMPUTE] - before[DATA])
        self._saves += seconds[SAVING] > before[SAVING]
        if now >= self._due_time and self.steps >= self._due_step:
            self._context.control.wants_meeting = True

    def _begin_window(self) -> None:
        self._work.clear()
        self._window_began, self._at_window, self._without_core = self.steps, self._at_step, _seconds_without_core()
        if self._context.rank == 0:
            seconds = min(_LONGEST_WINDOW_SECONDS, (self._step_ended - self._started) / 4)
            self._due_time = self._step_ended + max(_SHORTEST_WINDOW_SECONDS, seconds)
            self._due_step = self.steps + window_steps(self._context.world_size)

    def _own(self) -> RankTimes:
        if self._stopped is not None:
            return self._stopped
        if activity.current() is self._activity:  # only its own thread may move the stopwatch
            self._watch.read()
        seconds = tuple(self._watch.seconds) if self.steps > 1 else self._at_start
        steps = max(1, self.steps - self._window_began)
        ordinary = sorted(self._work)[: max(1, 3 * len(self._work) // 4)]  # without a validation, or a hiccup
        return RankTimes(
            steps=self.steps,
            samples=self._rows - self._rows_before,
            peak_memory=_peak_memory(self._context.device),
            timed_samples=self._rows - self._rows_at_start,
            saves=self._saves + (seconds[SAVING] > self._at_step[SAVING]),
            **dict(zip(PHASES, map(sub, seconds, self._at_start), strict=True)),
            step_work=fmean(ordinary or [0]),
            step_data=(self._at_step[DATA] - self._at_window[DATA]) / steps,
            step_without_core=(_seconds_without_core() - self._without_core) / steps,
        )

    def compare(self) -> None:
        """Collective: learn every rank's times, and name those that have become slow."""
        world, own = self._context.world, torch.tensor(self._own(), dtype=torch.float64, device="cpu")
        with activity.operation("comparing timings", sealed=True):
            self._hosts = self._hosts or _hosts(world)
            ranks = [RankTimes(*row) for row in world.all_gather(own).tolist()]
        earlier, self._ranks = self._ranks or [RankTimes()] * len(ranks), ranks
        window = [
            RankTimes(*map(sub, now, before))._replace(peak_memory=now.peak_memory)
            for now, before in zip(ranks, earlier, strict=True)
        ]
        if window[0].steps and window[0].seconds:
            figures = cast(dict[str, float], _figures(window, self._repeats))
            self.latest_window = {name: figures[name] for name in ("samples_per_second", *PHASES, "peak_memory")}
        if window[0].steps >= _SHORTEST_WINDOW_STEPS:
            self._judge(window[0].seconds)
        self._begin_window()

    def _judge(self, seconds: float) -> None:
        self._lags = bottlenecks.lags(self._ranks, self._lags, seconds)
        slow = {rank: lag for rank, lag in self._lags.items() if lag.is_persistent}
        new = {rank: lag for rank, lag in slow.items() if rank not in self._slow}
        self._slow |= slow
        if new and self._context.rank == 0:
            log.warning("%s", bottlenecks.name_slow(new, self._hosts))

    def stop(self) -> None:
        """Collective: training is over, and every rank gets the same final figures."""
        if self._context.world.is_open:
            self._stopped = self._own()
            self.compare()

    @property
    def _repeats(self) -> float:
        """How many ranks read each row."""
        return self._context.world_size / self._context.data_replica[1]

    def timings(self) -> Timings:
        context, own = self._context, self._own()
        ranks = dict(enumerate(self._ranks)) | {context.rank: own}
        hosts = dict(enumerate(self._hosts)) | {context.rank: socket.gethostname()}
        job = _figures(list(ranks.values()), self._repeats * len(ranks) / context.world_size)
        job["steps"], job["seconds"] = self.steps, own.seconds
        # The others' counts are older than this rank's, and have grown alike since.
        earlier = self._ranks[context.rank] if self._ranks else own
        job["samples"] += round((own.samples - earlier.samples) * (len(ranks) - 1) / self._repeats)
        still_slow = {rank: lag for rank, lag in self._slow.items() if rank in self._lags}
        return {
            **job,
            "ranks": [{"rank": rank, "host": hosts[rank], **_figures([each])} for rank, each in ranks.items()],
            "slow_ranks": sorted(self._slow),
            "advice": bottlenecks.advice(ranks, still_slow, context.options.checkpoint_format),
        }


def window_steps(world_size: int) -> int:
    """The fewest. Each rank hears from all, so a larger job takes longer windows, and pays no more a step."""
    return max(_SHORTEST_WINDOW_STEPS, world_size // 4)


def _figures(ranks: Sequence[RankTimes], repeats: float = 1) -> Figures:
    return {
        "steps": int(ranks[0].steps),
        "samples": round(sum(each.samples for each in ranks) / repeats),
        "seconds": ranks[0].seconds,
        "samples_per_second": sum(each.share(each.timed_samples) for each in ranks) / repeats,
        "data": fmean(each.share(each.data) for each in ranks),
        "compute": fmean(each.share(each.compute) for each in ranks),
        "waiting": fmean(each.share(each.waiting) for each in ranks),
        "saving": fmean(each.share(each.saving) for each in ranks),
        "peak_memory": int(max(each.peak_memory for each in ranks)),
    }


def summary(timings: Timings, device: torch.device) -> str:
    rate = timings["samples_per_second"]
    speed = f"{rate:,.{0 if rate >= 100 else 2}f} samples a second, " if rate else ""
    shares = {
        "data": timings["data"],
        "compute": timings["compute"],
        "waiting for other ranks": timings["waiting"],
        "saving": timings["saving"],
    }
    lines = [
        f"Timings of {timings['steps']:,} steps: {speed}{1e3 * timings['seconds'] / (timings['steps'] - 1):,.1f} ms a "
        f"step, peak {'GPU ' * (device.type == 'cuda')}memory {timings['peak_memory'] / 2**30:.2f} GiB a rank.",
        "Time: " + ", ".join(f"{name} {share:.0%}" for name, share in shares.items()) + ".",
    ]
    if device.type != "cpu" and len(timings["ranks"]) > 1:
        lines.append("Compute includes what the devices wait for each other, which the host's clock cannot see.")
    lines.append(f"To go faster: {timings['advice']}." if timings["advice"] else "Nothing stands out.")
    return "\n  ".join(lines)


def _hosts(world: Collective) -> list[str]:
    """Collective. As rows of bytes, because unpickling a name from each of a thousand ranks takes a while."""
    own = torch.tensor(list(socket.gethostname().encode()[:64].ljust(64)), dtype=torch.uint8, device="cpu")
    return [bytes(row).decode(errors="ignore").rstrip() for row in world.all_gather(own).tolist()]


def _gpu_is_busy() -> bool:
    """``query`` returns at once. It would spoil a CUDA graph that is being captured."""
    return not (torch.cuda.is_current_stream_capturing() or torch.cuda.current_stream().query())


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _seconds_without_core() -> float:
    """How long Linux has kept this thread in its run queue."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0
