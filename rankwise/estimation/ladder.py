"""The cheapest plan that fits: replicas, then sharding, activation checkpointing, smaller batches and offload."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field, replace

from rankwise.clusters import Topology
from rankwise.errors import ConfigurationError
from rankwise.estimation import obstacles
from rankwise.estimation.footprints import Usage, usage_of
from rankwise.estimation.job import Job, Tracer, Variation, readable
from rankwise.registry import STRATEGIES
from rankwise.strategies import Strategy

_MOST_DEVICES = 4096


@dataclass(frozen=True, kw_only=True)
class Choice:
    strategy: str
    activation_checkpointing: bool = False
    micro_batch_size: int | None = None
    global_batch_size: int | None = None
    reasons: list[str] = field(default_factory=list)
    """A line for each plan that was considered."""

    def create(self) -> Strategy:
        policy = {"activation_checkpointing_policy": True} if self.activation_checkpointing else {}
        strategy: Strategy = STRATEGIES.create(self.strategy, **policy)
        return strategy

    def __str__(self) -> str:
        rows = self.micro_batch_size
        measures = ["activation checkpointing"] * self.activation_checkpointing
        measures += [f"micro-batches of {rows} row{'s' * (rows != 1)}"] * bool(rows)
        return f"{self.strategy} with {' and '.join(measures)}" if measures else self.strategy


class Ladder:
    def __init__(self, tracer: Tracer, job: Job) -> None:
        """``tracer`` should remember its answers."""
        self._tracer, self._job = tracer, job
        self._base = tracer(Variation())
        self._tried: dict[str, tuple[Choice, Usage]] = {}
        self._lines: dict[str, None] = {}

    def climb(self) -> Choice:
        """Raises ``ConfigurationError`` if nothing fits, or if the step cannot be traced."""
        base, job = self._base, self._job
        if base.untraced:
            raise ConfigurationError(
                f"strategy='auto_fit' cannot know how much memory this job needs: {base.untraced}. "
                "Name a strategy, such as 'ddp' or 'fsdp'."
            )
        choice = self._cheapest()
        assert job.memory is not None and job.limit is not None
        share = f" (of {readable(job.memory)})" * job.on_gpu
        lines = [f"tensors may take {readable(job.limit)} a device{share}", *self._lines]
        if choice is None:
            raise ConfigurationError(
                "\n  ".join([f"strategy='auto_fit' finds no plan that fits. {self._advice()}", *lines])
            )
        if choice.micro_batch_size:
            lines.append(f"each step still takes {choice.global_batch_size} rows")
            if base.is_plain_loop:
                lines[-1] += "; a loop that counts steps must count only `if not strategy.is_accumulating`"
        return replace(choice, reasons=lines + list(base.notes))

    def _cheapest(self) -> Choice | None:
        for choice in (Choice(strategy=self._replicas()), sharded := Choice(strategy="fsdp")):
            if self._fits(choice):
                return choice
        if (recomputed := self._with_checkpointing(sharded)) is not None:
            if self._fits(recomputed):
                return recomputed
            sharded = min(sharded, recomputed, key=self._peak)
        if choice_in_parts := self._in_parts(min((each for each, _ in self._tried.values()), key=self._peak)):
            return choice_in_parts
        if not self._job.on_gpu:
            self._lines["no offload: CPU ranks have no other memory"] = None
            return None
        offloaded = replace(sharded, strategy="fsdp_cpu_offload")
        return offloaded if self._fits(offloaded) else self._in_parts(offloaded)

    def _replicas(self) -> str:
        if self._job.topology.world_size == 1:
            return "single_device"
        reached = {each.weight for each in self._base.timeline.gradients} if self._base.timeline else set()
        has_unused = any(each.is_trained and index not in reached for index, each in enumerate(self._base.weights))
        return "ddp_find_unused_parameters_true" if has_unused else "ddp"

    def _with_checkpointing(self, choice: Choice) -> Choice | None:
        obstacle = self._base.against_recomputing
        if obstacle is None and (failure := self._tracer(Variation(recomputed=True)).untraced):
            obstacle = f"the step fails with it, as one that fills a cache does (use_cache=False helps): {failure}"
        if obstacle is not None:
            self._lines[f"no activation checkpointing: {obstacle}"] = None
            return None
        return replace(choice, activation_checkpointing=True)

    def _in_parts(self, choice: Choice) -> Choice | None:
        """With the fewest micro-batches that fit."""
        base, rows = self._base, self._base.rows or 1
        sizes = sorted({-(-rows // parts) for parts in range(2, rows + 1)})
        candidates = [replace(choice, micro_batch_size=size, global_batch_size=base.step_rows) for size in sizes]
        obstacle = base.against_splitting or (None if candidates else "a batch has one row already")
        if obstacle is None:
            part = self._tracer(_variation(candidates[0]))
            obstacle = part.untraced or part.against_splitting or obstacles.between(base, part)
        if obstacle is not None:
            self._lines[f"no smaller batches: {obstacle}"] = None
            return None
        if not self._usage(candidates[0]).fits:
            self._fits(candidates[0])
            return None
        best = candidates[bisect_left(candidates, True, 1, key=lambda each: not self._usage(each).fits) - 1]
        self._fits(best)
        return best

    def _usage(self, choice: Choice, job: Job | None = None) -> Usage:
        return usage_of(choice.create(), self._tracer(_variation(choice)), job or self._job)

    def _fits(self, choice: Choice) -> bool:
        """Notes the answer for the report."""
        usage = self._usage(choice)
        self._tried[str(choice)] = (choice, usage)
        host = f", and {readable(usage.host)} a rank on the host" * bool(usage.host)
        self._lines[f"{choice} needs {readable(usage.peak or 0)}{host}: {'fits' if usage.fits else 'too much'}"] = None
        return bool(usage.fits)

    def _peak(self, choice: Choice) -> int:
        return self._tried[str(choice)][1].peak or 0

    def _advice(self) -> str:
        def job_of(count: int) -> Job:
            return replace(self._job, topology=Topology(world_size=count, local_size=count))

        on_device = [replace(choice, strategy="fsdp") for choice, _ in self._tried.values()]
        leanest = min(on_device, key=lambda each: self._usage(each, job_of(_MOST_DEVICES)).peak or 0)
        counts = range(self._job.topology.world_size + 1, _MOST_DEVICES + 1)
        place = bisect_left(counts, True, key=lambda count: bool(self._usage(leanest, job_of(count)).fits))
        if place < len(counts):
            return f"It would fit on {counts[place]} devices, as {leanest}."
        floor = readable(self._usage(leanest, job_of(_MOST_DEVICES)).peak or 0)
        return (
            f"No number of devices would: what cannot be sharded takes {floor} on each. Use devices with more memory, "
            "shorter rows, or a 16-bit precision."
        )


def _variation(choice: Choice) -> Variation:
    return Variation(
        recomputed=choice.activation_checkpointing,
        micro_batch_size=choice.micro_batch_size,
        global_batch_size=choice.global_batch_size,
    )
