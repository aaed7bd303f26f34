"""What each engine holds while a traced step runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, groupby

import torch

from rankwise.estimation.job import Job, Variation
from rankwise.estimation.recording import Timeline, Trace, Use
from rankwise.strategies import DDP, FSDP, DeepSpeed, Strategy
from rankwise.strategies.deepspeed import filling
from rankwise.strategies.deepspeed.settings import OFFLOAD_OPTIMIZER, OFFLOAD_PARAMETERS, ZERO

_MASTER_ITEMSIZE = 4
_DEEPSPEED_DEFAULTS = {"param_persistence_threshold": 10**5}


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Bytes on one device. Each part is at its own largest, so ``peak`` may be below their sum. None is not known."""

    weights: int
    gradients: int
    optimizer: int | None
    activations: int | None
    temporary: int | None
    """Gathered weights, the engine's buckets, and what the optimizer's step needs for a moment."""
    peak: int | None
    host: int
    """What a rank offloads."""
    fits: bool | None


@dataclass
class _Footprint:
    trace: Trace
    timeline: Timeline
    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    buckets: float = 0
    step: float = 0
    """What the optimizer's step adds."""
    set_up: float = 0
    """A peak of its own, before the optimizer has any state."""
    host: float = 0
    temporary: Counter[int] = field(default_factory=Counter)
    absent: Counter[int] = field(default_factory=Counter)
    """Both are changes by tick. This is how much of ``gradients`` does not exist yet."""

    def hold(self, first: int, last: int, size: float) -> None:
        self.temporary[first] += int(size)
        self.temporary[last + 1] -= int(size)

    def grow_gradients(self, arrivals: dict[int, tuple[int, float]]) -> None:
        """For an engine that frees them after each step. Takes each weight's first tick and bytes."""
        if not self.trace.accumulates:
            for tick, size in arrivals.values():
                self.absent[(self.timeline.backward_start or 0) if self.trace.keeps_gradients else 0] += int(size)
                self.absent[tick] -= int(size)

    def usage(self, job: Job) -> Usage:
        trace, timeline = self.trace, self.timeline
        weights, ticks = int(self.weights + trace.buffers), range(len(timeline.activations))
        resident = weights + self.gradients + self.optimizer + self.buckets
        temporary = list(accumulate(self.temporary[tick] for tick in ticks))
        absent = accumulate(self.absent[tick] for tick in ticks)
        # The last step's outputs live until the loop has new ones.
        own = [
            trace.batch + size + timeline.carried * (tick < (timeline.backward_start or 0))
            for tick, size in enumerate(timeline.activations)
        ]
        passes = max((a + b - c for a, b, c in zip(own, temporary, absent, strict=True)), default=0)
        peak = int(max(resident + max(passes, self.step + trace.batch + timeline.carried), self.set_up))
        is_known, has_timeline = trace.untraced is None, trace.timeline is not None
        fits = None if job.limit is None else peak <= job.limit and self.host <= (job.host_memory or self.host)
        return Usage(
            weights=weights,
            gradients=int(self.gradients),
            optimizer=None if trace.state is None else int(self.optimizer),
            activations=max(own) if has_timeline else None,
            temporary=int(self.buckets + max(*temporary, self.step)) if is_known else None,
            peak=peak if is_known else None,
            host=int(self.host),
            fits=fits if is_known else None if fits else fits,  # what is known may be too much already
        )


def is_modelled(strategy: Strategy) -> bool:
    if isinstance(strategy, FSDP):
        return strategy.tensor_parallel == 1
    return strategy.needs.distributed_type in ("single_device", "ddp", "deepspeed")


def variation_for(strategy: Strategy, job: Job) -> Variation:
    """The trace that ``usage_of`` needs for this strategy."""
    is_mixed = job.precision.autocast is not None
    if isinstance(strategy, DeepSpeed):
        return Variation(
            narrowed=is_mixed and strategy.stage > 0 and not strategy._settings.get("torch_autocast.enabled")
        )
    if isinstance(strategy, FSDP):
        policies = (strategy.auto_wrap_policy is not None, strategy.activation_checkpointing_policy)
        sharder = strategy if any(policies) or strategy.ignored_modules else None
        return Variation(sharder=sharder, narrowed=is_mixed and strategy.param_dtype is not None)
    return Variation()


def usage_of(strategy: Strategy, trace: Trace, job: Job) -> Usage:
    footprint = _Footprint(trace, trace.timeline or Timeline())
    if isinstance(strategy, FSDP):
        _fsdp(footprint, strategy, job)
    elif isinstance(strategy, DeepSpeed) and strategy.stage:
        _zero(footprint, strategy, job)
    else:
        _replicas(footprint, job, has_buckets=_has_buckets(strategy, trace, job))
    return footprint.usage(job)


def _first_gradients(timeline: Timeline) -> dict[int, int]:
    return {each.weight: each.tick for each in reversed(timeline.gradients)}


def _scratch(trace: Trace, job: Job, *, has_masters: bool = False) -> int:
    """The fused kernel needs none."""
    is_wide = has_masters or all(each.itemsize == _MASTER_ITEMSIZE for each in trace.weights if each.is_trained)
    may_fuse = job.options.fused_optimizer and job.topology.world_size > 1 and job.precision.dtype is None
    return 0 if trace.is_fusable and is_wide and may_fuse else trace.scratch


def _is_copied(job: Job) -> bool:
    """gloo copies what it sends. NCCL and shared memory do not."""
    return not job.on_gpu and (job.topology.num_nodes > 1 or not job.options.shared_memory)


def _has_buckets(strategy: Strategy, trace: Trace, job: Job) -> bool:
    if isinstance(strategy, DDP) and not (job.on_gpu or _is_copied(job)) and job.topology.world_size > 1:
        return not strategy.spares_buckets([each.bytes for each in trace.weights if each.is_trained])
    return strategy.needs.distributed_type == "ddp"


def _replicas(footprint: _Footprint, job: Job, *, has_buckets: bool) -> None:
    trace = footprint.trace
    footprint.weights = sum(each.bytes for each in trace.weights)
    footprint.gradients = gradients = sum(each.bytes for each in trace.weights if each.is_trained)
    footprint.optimizer = trace.state or 0
    footprint.step = _scratch(trace, job)
    if has_buckets:
        # Gradients are views of the buckets, but not while they accumulate, and the buckets are regrouped once.
        footprint.buckets = gradients * trace.accumulates
        footprint.set_up = footprint.weights + trace.buffers + 2 * gradients
    else:
        arrivals = _first_gradients(footprint.timeline).items()
        footprint.grow_gradients({index: (tick, trace.weights[index].bytes) for index, tick in arrivals})


def _fsdp(footprint: _Footprint, strategy: FSDP, job: Job) -> None:
    trace, timeline, topology = footprint.trace, footprint.timeline, job.topology
    ranks = strategy.shard_size or (topology.local_size if strategy.hybrid else topology.world_size)
    offloads = strategy.cpu_offload and job.on_gpu
    # With param_dtype the trace has the gathered dtype, and the shards keep the model's own.
    widening = 2 if variation_for(strategy, job).narrowed else 1
    scratch = _scratch(trace, job, has_masters=widening > 1)
    shards = [each.bytes * widening / (1 if each.unit is None else ranks) for each in trace.weights]
    trained = sum(size for size, each in zip(shards, trace.weights, strict=True) if each.is_trained)
    share = trained / max(1, sum(each.bytes for each in trace.weights if each.is_trained))
    if offloads:
        footprint.host = sum(shards) + trained + ((trace.state or 0) + scratch) * share
    else:
        footprint.weights, footprint.gradients = sum(shards), trained
        footprint.optimizer, footprint.step = (trace.state or 0) * share, scratch * share
    whole: Counter[int | None] = Counter()
    for each in trace.weights:
        whole[each.unit] += each.bytes
    end, gloo = len(timeline.activations) - 1, _is_copied(job)
    footprint.hold(0, end, whole[0])
    footprint.hold(0, 0, whole[0] * gloo)

    visits = list(_visits(trace, timeline))
    reduced_at: dict[int | None, int] = {0: end, None: end}
    for place, (unit, first, last, in_backward) in enumerate(visits):
        following = visits[place + 1] if visits[place + 1 :] else None
        if strategy.reshard_after_forward:
            footprint.hold(first, last, whole[unit])
        elif not in_backward:
            footprint.hold(first, max(each[2] for each in visits if each[0] == unit), whole[unit])
        if in_backward:
            reduced_at[unit] = last
            prefetches = following and following[3] and strategy.reshard_after_forward
            footprint.hold(first, last, whole[following[0]] if following and prefetches else 0)
        else:  # the all-gather's own output is kept until the next has ended
            footprint.hold(first, following[1] if following else last, whole[unit] * (ranks > 1))

    arrivals = _first_gradients(timeline)
    unreduced: Counter[int | None] = Counter()
    for index, tick in arrivals.items():
        if (weight := trace.weights[index]).unit is not None:
            footprint.hold(tick, max(tick, reduced_at.get(weight.unit, end)), weight.bytes)
            unreduced[weight.unit] += weight.bytes
    # The reduce-scatter's input is a copy, which replaces the unit's weights and is kept until the next one.
    order = sorted(unreduced, key=lambda unit: reduced_at.get(unit, end))
    for home, after in zip(order, [*order[1:], 0], strict=False):
        tick, size = reduced_at.get(home, end), unreduced[home] * widening
        footprint.hold(tick + 1, reduced_at.get(after, end), size)
        footprint.hold(tick, tick, max(0, size * (1 + gloo) - whole[home] - unreduced[home] * gloo))
    if not offloads:
        homes = {index: reduced_at.get(trace.weights[index].unit, end) for index in arrivals}
        footprint.grow_gradients({index: (tick, shards[index]) for index, tick in homes.items()})


def _visits(trace: Trace, timeline: Timeline) -> Iterator[tuple[int, int, int, bool]]:
    """Each stretch in which one block is gathered: the unit, the first and last tick, and whether it is in backward."""
    uses = [each for each in sorted(timeline.uses + timeline.gradients) if trace.weights[each.weight].unit]
    previous: Use | None = None
    for (unit, in_backward), group in groupby(uses, lambda use: (trace.weights[use.weight].unit, use.in_backward)):
        stretch = list(group)
        first = previous.tick + 1 if previous and previous.in_backward == in_backward else stretch[0].tick
        previous = stretch[-1]
        yield unit or 0, min(first, previous.tick), previous.tick, in_backward


def _zero(footprint: _Footprint, strategy: DeepSpeed, job: Job) -> None:
    trace, timeline, settings = footprint.trace, footprint.timeline, strategy._settings
    ranks, stage = job.topology.world_size, strategy.stage
    buffers = filling.buffer_sizes(sum(each.elements + ranks for each in trace.weights), ranks)
    given = filling.engine_config(settings, torch.float32, buffers=buffers)[ZERO]
    config = _DEEPSPEED_DEFAULTS | {key.removeprefix("stage3_"): value for key, value in given.items()}
    trained = [each for each in trace.weights if each.is_trained]
    count, size = sum(each.elements for each in trained), sum(each.bytes for each in trained)
    itemsize, masters = size / max(1, count), _MASTER_ITEMSIZE * count / ranks
    footprint.weights = sum(each.bytes for each in trace.weights) / (ranks if stage == 3 else 1)
    footprint.gradients = size / (1 if stage == 1 else ranks)
    offloads = job.on_gpu and settings.offload_device(OFFLOAD_OPTIMIZER) is not None
    updates_in_place = stage == 3 and itemsize == _MASTER_ITEMSIZE and not offloads
    footprint.optimizer = masters * ((not updates_in_place) + (trace.state or 0) / max(1, size))
    # The step works on a float32 copy of one block of the gradients.
    block = min(masters, _MASTER_ITEMSIZE * config["sub_group_size"]) if stage == 3 else masters
    flattened = itemsize / _MASTER_ITEMSIZE if itemsize < _MASTER_ITEMSIZE else 0  # before it is widened
    footprint.step = block * (1 + max(_scratch(trace, job, has_masters=True) / max(1, size), flattened))
    bucket = int(config["reduce_bucket_size"])
    if stage == 3:
        footprint.buckets = bucket * itemsize
        _gather_for_zero(footprint, config, gloo=_is_copied(job))
    else:
        copies = 2 if config.get("overlap_comm") else 1
        footprint.hold(timeline.backward_start or 0, len(timeline.activations), copies * bucket * itemsize)
    filled = 0
    for place, gradient in enumerate(timeline.gradients if stage > 1 else ()):
        weight, following = trace.weights[gradient.weight], timeline.gradients[place + 1 : place + 2]
        filled += weight.elements
        tick = following[0].tick if following else gradient.tick
        if not following or filled + trace.weights[following[0].weight].elements > bucket:
            footprint.hold(gradient.tick + 1, tick, weight.bytes * (weight.elements > bucket))
            footprint.hold(tick, tick, filled * itemsize * ((stage == 3) + _is_copied(job)))  # flattened, and sent
            filled = 0
    if offloads:
        footprint.host += footprint.optimizer + masters + footprint.gradients * (stage > 1)
        footprint.optimizer, footprint.step, footprint.gradients = 0, 0, footprint.gradients * (stage == 1)
    if job.on_gpu and settings.offload_device(OFFLOAD_PARAMETERS):
        footprint.host, footprint.weights = footprint.host + footprint.weights, 0


def _gather_for_zero(footprint: _Footprint, config: dict[str, int], *, gloo: bool) -> None:
    """Stage 3 gathers layer by layer. It keeps what is small or needed again soon, and fetches some ahead."""
    weights, timeline = footprint.trace.weights, footprint.timeline
    end = len(timeline.activations) - 1
    small = {index for index, each in enumerate(weights) if each.elements <= config["param_persistence_threshold"]}
    footprint.buckets += sum(weights[index].bytes for index in small)
    uses = [each for each in sorted(timeline.uses + timeline.gradients) if each.weight not in small]
    visits = [list(group) for _, group in groupby(uses, lambda use: (use.weight, use.in_backward))]
    passed = [0, *accumulate(weights[visit[0].weight].elements for visit in visits)]
    latest: dict[int, int] = {}
    ahead = min(config["prefetch_bucket_size"], config["max_live_parameters"])
    for place, visit in enumerate(visits):
        index, first = visit[0].weight, visit[0].tick
        if (before := latest.get(index)) is not None and (
            passed[place] - passed[before + 1] < config["max_reuse_distance"]
        ):
            first = visits[before][-1].tick + 1
        else:
            early = place
            while early and passed[place] - passed[early] < ahead:
                early -= 1
            footprint.hold(first, first, weights[index].bytes * gloo)
            first = visits[early][0].tick
        footprint.hold(first, min(end, visit[-1].tick), weights[index].bytes)
        latest[index] = place
