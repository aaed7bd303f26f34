"""Flags + an environment + a machine -> a plan. Starts nothing and changes no global state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from rankwise import builtin
from rankwise.accelerators import Accelerator
from rankwise.clusters import Cluster, Layout, Request, Topology
from rankwise.clusters.detection import detect_cluster
from rankwise.clusters.membership import Membership, own_environment
from rankwise.clusters.ray import in_ray_worker
from rankwise.connector import checks
from rankwise.connector.flags import DeviceChoice, Flags, is_auto, parse_devices
from rankwise.connector.machine import Machine
from rankwise.connector.remote import Remote, remote_machine
from rankwise.connector.threads import threads_per_rank
from rankwise.errors import ConfigurationError
from rankwise.launchers import launcher_named
from rankwise.options import Options
from rankwise.plan import Parts, Plan
from rankwise.precision import Precision
from rankwise.registry import ACCELERATORS, CLUSTERS, LAUNCHERS, PRECISIONS, STRATEGIES
from rankwise.strategies import Needs, Strategy

_AUTO_ACCELERATORS = ("tpu", "cuda", "mps", "cpu")
_GPUS = ("cuda", "mps")


def resolve(flags: Flags, env: Mapping[str, str], machine: Machine) -> Plan:
    """The plan for ``flags``, or a ``ConfigurationError`` that says why there is none."""
    return choose(flags, env, machine)[1]


def choose(flags: Flags, env: Mapping[str, str], machine: Machine) -> tuple[Strategy, Plan]:
    """The plan, and the strategy that it was checked against."""
    reasons: dict[str, str] = {}
    devices = parse_devices(flags.devices)
    precision = _precision(flags, reasons)
    named = None if is_auto(flags.strategy) else named_strategy(flags.strategy)
    given = _merged(flags.options, named[1].given_options if named else {})
    asked = None if given.get("launcher") is None else LAUNCHERS.entry(str(given["launcher"])).name
    launcher = asked or (named[1].needs.launchers[0] if named else "in_process")
    starter = launcher_named(launcher)
    env = own_environment(env, starts_ranks=not starter.caller_is_rank)
    remote = starter.remote and Membership.read(env) is None
    cluster = Remote() if remote else _cluster(flags, env, reasons)
    if remote:
        machine = remote_machine(launcher, starter, flags, machine)
    elif is_auto(flags.accelerator) and cluster.keeps_to_cpu(env):
        machine = replace(machine, devices={"cpu": 1})
    if named is not None:
        checks.check_packages(named[0], named[1].needs, machine)
    accelerator = _accelerator(flags, named, machine, reasons)
    alone = named is not None and not named[1].needs.several_devices
    available = 1 if alone else max(1, machine.count(accelerator))
    request = Request(devices=devices.count, num_nodes=flags.num_nodes, available=available)
    layout = _layout(cluster, env, request, alone, reasons)
    name, strategy = named or _automatic_strategy(accelerator, cluster, layout, reasons)
    checks.check_packages(name, strategy.needs, machine)
    options = Options.parse(
        _merged(flags.options, strategy.given_options) | ({"launcher": asked} if asked else {}), env
    )
    plan = Plan(
        strategy=name,
        distributed_type=strategy.needs.distributed_type,
        accelerator=accelerator.name,
        devices=_device_indices(flags, devices, accelerator, layout, options, machine),
        cluster=cluster.name,
        launcher=_launcher(name, strategy.needs, layout, options, env, machine, reasons),
        precision=precision.name,
        sync_batchnorm=flags.sync_batchnorm,
        fused_optimizer=options.fused_optimizer
        and layout.topology.world_size > 1
        and accelerator.name in ("cpu", "cuda")
        and precision.dtype is None
        and (strategy.needs.fuses_shards or not strategy.needs.partitions_state),
        threads=threads_per_rank(env, layout, cores=machine.cores, already_set=machine.threads_are_set),
        remote=remote,
        layout=layout,
        options=options,
        reasons=reasons,
        parts=Parts(accelerator=accelerator, cluster=cluster, precision=precision),
    )
    checks.check_needs(plan, strategy.needs)
    checks.check_options(plan)
    checks.check_backend(plan)
    starter.check(plan)
    accelerator.check(plan)
    strategy.check(plan)
    return strategy, plan


def _precision(flags: Flags, reasons: dict[str, str]) -> Precision:
    if isinstance(flags.precision, Precision):
        return flags.precision
    if flags.precision is None:
        reasons["precision"] = "the default"
    return cast(Precision, PRECISIONS.create("32-true" if flags.precision is None else str(flags.precision)))


def _cluster(flags: Flags, env: Mapping[str, str], reasons: dict[str, str]) -> Cluster:
    if isinstance(flags.cluster, Cluster):
        return flags.cluster
    if not is_auto(flags.cluster):
        return cast(Cluster, CLUSTERS.create(flags.cluster))
    # A rank's environment holds the RANK that we exported, which would look like torchrun's.
    if (membership := Membership.read(env)) is not None:
        reasons["cluster"] = "this process is part of a running job"
        return cast(Cluster, CLUSTERS.create(membership.cluster if membership.cluster in CLUSTERS else "local"))
    cluster, reasons["cluster"] = detect_cluster(env)
    return cluster


def named_strategy(flag: str | Strategy) -> tuple[str, Strategy]:
    if isinstance(flag, Strategy):
        return type(flag).__name__, flag
    return STRATEGIES.entry(flag).name, STRATEGIES.create(flag)


def _automatic_strategy(
    accelerator: Accelerator, cluster: Cluster, layout: Layout, reasons: dict[str, str]
) -> tuple[str, Strategy]:
    for_one, for_several = accelerator.auto_strategies
    if cluster.auto_strategy is not None and layout.external:
        name, reasons["strategy"] = cluster.auto_strategy, f"auto: started by {cluster.name}"
    elif layout.topology.world_size == 1:
        name, reasons["strategy"] = for_one, "auto: one device"
    else:
        name, reasons["strategy"] = for_several, "auto: several devices"
    return named_strategy(name)


def _accelerator(
    flags: Flags, named: tuple[str, Strategy] | None, machine: Machine, reasons: dict[str, str]
) -> Accelerator:
    flag = flags.accelerator
    if isinstance(flag, Accelerator):
        candidates = [flag]
    elif is_auto(flag):
        candidates = [
            ACCELERATORS.create(name) for name in (named[1].needs.accelerators if named else _AUTO_ACCELERATORS)
        ]
    else:
        candidates = [ACCELERATORS.create(name) for name in (_GPUS if flag.strip().lower() == "gpu" else [flag])]
    for candidate in candidates:
        if machine.count(candidate):
            if len(candidates) > 1:
                reasons["accelerator"] = f"the first found of {', '.join(each.name for each in candidates)}"
            return candidate
    asker = f"strategy={named[0]!r}" if named and is_auto(flag) else f"accelerator={flag!r}"
    raise ConfigurationError(
        f"{asker} needs a {' or '.join(each.name for each in candidates)} device, and this process sees none. "
        f"{candidates[0].absent_hint}"
    )


def _layout(cluster: Cluster, env: Mapping[str, str], request: Request, alone: bool, reasons: dict[str, str]) -> Layout:
    membership = Membership.read(env)
    layout = cluster.layout(env, request) if membership is None else _within_job(membership.layout, request, alone)
    if request.devices is None:
        reasons["devices"] = f"as started by {cluster.name}" if layout.external else "auto"
    return layout


def _within_job(job: Layout, request: Request, alone: bool) -> Layout:
    """A later plan in a process that is a rank already: one device by itself, or the same ranks again."""
    topology = job.topology
    devices = request.devices or (topology.local_size if job.external and not alone else request.available)
    nodes = request.num_nodes or (1 if request.devices == 1 or alone else topology.num_nodes)
    if (devices, nodes) == (1, 1):
        return Layout(topology=Topology())
    if (devices, nodes) != (topology.local_size, topology.num_nodes):
        raise ConfigurationError(
            f"devices={devices} and num_nodes={nodes}, but this process is already rank {topology.rank} of a job with "
            f"devices={topology.local_size} and num_nodes={topology.num_nodes}. Keep those, use devices=1, or start "
            "each job with launcher='spawn', whose ranks end with the call."
        )
    return job


def _merged(from_flags: Mapping[str, Any], from_strategy: Mapping[str, Any]) -> dict[str, Any]:
    for name in from_flags.keys() & from_strategy.keys():
        if from_flags[name] != from_strategy[name]:
            raise ConfigurationError(
                f"{name}={from_flags[name]!r} was passed, but the strategy has {name}={from_strategy[name]!r}. "
                "Set it in one place."
            )
    return {**from_strategy, **from_flags}


def _device_indices(
    flags: Flags, choice: DeviceChoice, accelerator: Accelerator, layout: Layout, options: Options, machine: Machine
) -> tuple[int, ...]:
    ranks = layout.topology.local_size
    if accelerator.virtual:
        checks.check_process_count(flags.devices, choice, accelerator, layout, machine)
        return tuple(range(ranks))
    if layout.device is not None and choice.indices is None:
        return tuple(layout.device if rank == layout.topology.local_rank else rank for rank in range(ranks))
    if layout.devices_are_bound and choice.indices is None and machine.count(accelerator) < ranks:
        shared = machine.count(accelerator) if layout.devices_overlap else 1
        return tuple(rank % shared for rank in range(ranks))  # ranks that still collide are moved when they check in
    checks.check_devices_exist(flags.devices, choice, accelerator, ranks, options, machine)
    return choice.indices or tuple(range(ranks))


def _launcher(
    name: str,
    needs: Needs,
    layout: Layout,
    options: Options,
    env: Mapping[str, str],
    machine: Machine,
    reasons: dict[str, str],
) -> str:
    if layout.topology.world_size > 1 and (layout.external or Membership.read(env)):
        if options.launcher not in (None, "subprocess"):
            reasons["cluster"] = f"every rank runs already, so there is nothing to {options.launcher}"
        return "external" if layout.external else "subprocess"
    launcher = options.launcher or needs.launchers[0]
    is_named_only = launcher in builtin.LAUNCHERS and not launcher_named(launcher).remote
    if launcher not in needs.launchers and (is_named_only or "*" not in needs.launchers):
        choices = tuple(each for each in needs.launchers if each != "*")
        raise ConfigurationError(
            f"launcher={launcher!r} cannot start strategy={name!r}. Drop it, or choose from {choices}."
        )
    if launcher == "subprocess" and layout.topology.local_size == 1:
        return "in_process"
    if launcher == "subprocess" and in_ray_worker():
        raise ConfigurationError(
            f"strategy={name!r} starts its ranks by running your script again, and a Ray task, actor or trial has "
            "none. Pass launcher='ray', or launcher='fork' for ranks that share this worker's resources."
        )
    if launcher == "subprocess" and machine.interactive:
        if "strategy" in reasons and options.launcher is None and "fork" in needs.launchers:
            reasons["strategy"] += ", forked because this session is interactive"
            return "fork"
        raise ConfigurationError(
            f"strategy={name!r} starts its ranks by running your script again, and a notebook or interactive session "
            "has none. Use strategy='ddp_notebook', pass launcher='fork' with this strategy, or run a script."
        )
    return launcher
