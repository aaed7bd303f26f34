"""Each strategy's memory, side by side."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache

from rankwise.accelerators.cpu import usable_memory
from rankwise.clusters import Topology
from rankwise.connector import Machine
from rankwise.connector.flags import Flags, is_auto, parse_devices
from rankwise.connector.resolution import named_strategy
from rankwise.errors import ConfigurationError
from rankwise.estimation.footprints import Usage, is_modelled, usage_of, variation_for
from rankwise.estimation.job import USABLE_SHARE_OF_GPU, Job, Tracer, Variation, readable
from rankwise.estimation.ladder import Choice, Ladder
from rankwise.options import Options
from rankwise.precision import Precision
from rankwise.registry import ACCELERATORS, PRECISIONS, STRATEGIES
from rankwise.strategies import Strategy

_SHARDED = ("deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3", "fsdp")
_OFFLOADED = ("deepspeed_stage_3_offload", "fsdp_cpu_offload")
_COLUMNS = ("weights", "gradients", "optimizer", "activations", "temporary", "peak")


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Printing it gives the table."""

    parameters: int
    trained_parameters: int
    accelerator: str
    devices: int
    """On all nodes together."""
    memory: int | None
    precision: str
    batch_size: int | None
    strategies: dict[str, Usage]
    untraced: str | None
    """Why some figures are missing."""
    auto_fit: Choice | None
    """What that strategy would choose, if it was asked for."""
    auto_fit_error: str | None
    notes: list[str]

    def __getitem__(self, strategy: str) -> Usage:
        return self.strategies[strategy]

    def __str__(self) -> str:
        memory = f" of {readable(self.memory)}" if self.memory else ""
        rows = f", batch size {self.batch_size}" if self.batch_size else ""
        heading = f"{self.parameters:,} parameters, {self.trained_parameters:,} of them trained"
        lines = [heading, f"{self.devices} x {self.accelerator}{memory}, {self.precision}{rows}", "", *self._table()]
        if self.untraced:
            lines += ["", f"Cannot be traced: {self.untraced}. What that hides is marked with ?."]
        if self.auto_fit:
            lines += ["", f"auto_fit chooses {self.auto_fit}:", *(f"  {line}" for line in self.auto_fit.reasons)]
        if self.auto_fit_error:
            lines += ["", self.auto_fit_error]
        return "\n".join([*lines, *[""] * bool(self.notes), *(f"Note: {note}" for note in self.notes)])

    def _table(self) -> list[str]:
        table = [["strategy", *_COLUMNS, "fits"]]
        for name, usage in self.strategies.items():
            sizes = ["?" if size is None else readable(size) for size in map(asdict(usage).get, _COLUMNS)]
            verdict = {True: "yes", False: "no", None: "?"}[usage.fits]
            table.append([name, *sizes, verdict + f" ({readable(usage.host)} a rank on the host)" * bool(usage.host)])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, sizes, widths[1:]), verdict])
            for name, *sizes, verdict in table
        ]


def job_for(flags: Flags, memory: int | None, gpus: Mapping[str, int]) -> Job:
    """Devices need not exist here. ``gpus`` has the ``count`` and ``memory`` of those that do."""
    strategy = _made(flags.strategy)
    options = Options.parse({**(strategy.given_options if strategy else {}), **flags.options}, {})
    memory = memory or (int(options.memory_limit) if options.memory_limit else None)
    devices = parse_devices(flags.devices).count or gpus.get("count", 1)
    name = flags.accelerator.strip().lower() if isinstance(flags.accelerator, str) else flags.accelerator.name
    if name not in ("auto", "cpu", "cuda", "gpu"):
        raise ConfigurationError(
            f"Memory on accelerator={ACCELERATORS.entry(name).name!r} cannot be estimated. Pass 'cpu' or 'gpu'."
        )
    # More memory than this machine has is not meant for CPU ranks on it.
    on_gpu = bool(gpus) or (memory or 0) * devices > usable_memory() if name == "auto" else name != "cpu"
    precision = flags.precision
    return Job(
        topology=Topology.first_of_node(0, num_nodes=flags.num_nodes or 1, devices=devices),
        on_gpu=on_gpu,
        precision=precision if isinstance(precision, Precision) else PRECISIONS.create(str(precision or 32)),
        memory=memory or (gpus.get("memory") if on_gpu else usable_memory() // devices),
        options=options,
    )


def gpus_here() -> dict[str, int]:
    cuda = ACCELERATORS.create("cuda")
    count = Machine().count(cuda)
    return {"count": count, "memory": cuda.memory(0)} if count else {}


def report(tracer: Tracer, job: Job, strategy: str | Strategy, *, alone: bool) -> Estimate:
    """``strategy`` is the user's own. With ``alone``, the others are left out."""
    tracer = cache(tracer)
    own, notes = _made(strategy), []
    wants_choice = own is not None and own.needs.distributed_type == "auto_fit"
    names = ["ddp", *_SHARDED] if job.topology.world_size > 1 else ["single_device"]
    names += ["hsdp"] * (job.topology.num_nodes > 1) + list(_OFFLOADED) * job.on_gpu
    strategies: dict[str, Strategy] = {name: STRATEGIES.create(name) for name in names}
    if own is not None and not wants_choice:
        label = STRATEGIES.entry(strategy).name if isinstance(strategy, str) else f"{type(own).__name__}(...)"
        if is_modelled(own):
            strategies = {label: own} | ({} if alone else strategies)
        elif alone:
            raise ConfigurationError(
                f"The memory of strategy={label!r} cannot be estimated. Drop it to see the others."
            )
        else:
            notes.append(f"The memory of the script's own strategy, {label}, cannot be estimated.")
    traces = {name: tracer(variation_for(each, job)) for name, each in strategies.items()}
    usages = {name: usage_of(each, traces[name], job) for name, each in strategies.items()}
    base = tracer(Variation()) if wants_choice else next(iter(traces.values()))
    choice = error = None
    if wants_choice:
        try:
            if job.memory is None:
                raise ConfigurationError("auto_fit needs to know one device's memory, such as 80GiB. Give it.")
            choice = Ladder(tracer, job).climb()
        except ConfigurationError as refusal:
            error = str(refusal)
    elif all(usage.fits is False for usage in usages.values()):
        notes.append("None fits. Ask for the strategy auto_fit to see what would.")
    if job.on_gpu and job.memory:
        notes.append(f"A plan fits if its tensors take at most {USABLE_SHARE_OF_GPU:.0%} of a GPU's memory.")
    return Estimate(
        parameters=sum(each.elements for each in base.weights),
        trained_parameters=sum(each.elements for each in base.weights if each.is_trained),
        accelerator="cuda" if job.on_gpu else "cpu",
        devices=job.topology.world_size,
        memory=job.memory,
        precision=job.precision.name,
        batch_size=base.rows,
        strategies=usages,
        untraced=next((each.untraced for each in traces.values() if each.untraced), None),
        auto_fit=choice,
        auto_fit_error=error,
        notes=[*base.notes, *notes],
    )


def _made(strategy: str | Strategy) -> Strategy | None:
    return None if is_auto(strategy) else named_strategy(strategy)[1]
