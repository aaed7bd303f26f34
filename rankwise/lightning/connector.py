"""What Lightning's Trainer builds in place of its own accelerator connector."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple, cast

from rankwise.clusters.local import Unplaced
from rankwise.clusters.ray import is_train_worker
from rankwise.connector import connect
from rankwise.connector.flags import is_auto
from rankwise.errors import ConfigurationError, OutsideJobError
from rankwise.lightning.bridge import Bridge, bridge_for
from rankwise.lightning.environment import ClusterView
from rankwise.lightning.internals.checkpoints.ray_train import pass_prepare_trainer
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.stock_strategies import is_foreign, translate_strategy
from rankwise.lightning.internals.stock_types import Accelerator, CheckpointIO, ClusterEnvironment, StockConnector
from rankwise.lightning.precision import PrecisionBridge
from rankwise.lightning.translation.accelerators import translate_accelerator
from rankwise.lightning.translation.choices import Choices, shown
from rankwise.lightning.translation.clusters import EnvironmentCluster, translate_cluster
from rankwise.lightning.translation.plugins import as_list, claim_plugins
from rankwise.lightning.translation.precisions import check_precision, translate_precision
from rankwise.plan import Plan
from rankwise.rank_zero import rank_zero_info
from rankwise.strategies import Strategy

# Lightning passes these on every call, so they cannot be told from a choice.
_DEFAULTS = {"num_nodes": 1, "sync_batchnorm": False, "use_distributed_sampler": True}
_FLAGS = ("strategy", "accelerator", "devices", "precision", *_DEFAULTS)


class Connector:
    """Turns a Trainer's flags into a bridge.

    Args:
        flags: What Lightning hands its own connector.
        options: The keywords that only ``rankwise.Trainer`` has.
        overrides: What was passed to ``register``, which wins.
    """

    def __init__(
        self, namespace: Namespace, flags: Mapping[str, Any], options: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> None:
        connection = connect_choices(namespace, _collect(namespace, flags, options, overrides))
        core, late_plan, precision, accelerator, environment, checkpoint_io = connection
        if isinstance(precision, namespace.module("plugins").BitsandbytesPrecision) and core.device.type != "cuda":
            raise ConfigurationError(
                f"{shown(precision)} needs CUDA GPUs, and the accelerator is {core.plan.accelerator!r}. "
                "Pass accelerator='cuda', or drop the plugin."
            )
        torch_flags = {name: flags[name] for name in ("deterministic", "benchmark")}
        namespace.set_torch_flags(**torch_flags)

        self.strategy = bridge_for(core, namespace, precision)
        self.strategy.launcher.torch_flags, self.strategy.launcher.late_plan = torch_flags, late_plan
        if isinstance(cluster := core.plan.parts.cluster, EnvironmentCluster):  # also one that was detected
            environment = cluster.environment
        self.strategy.adopt_plugins(accelerator=accelerator, environment=environment)
        if is_train_worker(os.environ):
            pass_prepare_trainer(self.strategy)
        if checkpoint_io is not None:
            self.strategy.checkpoint_io = checkpoint_io
        self.use_distributed_sampler = False  # the bridge splits the loaders, so Lightning must not
        self.is_distributed = core.world_size > 1

    @property
    def accelerator(self) -> Accelerator:
        return self.strategy.accelerator

    @property
    def cluster_environment(self) -> ClusterView:
        return self.strategy.cluster_environment

    @property
    def precision_plugin(self) -> PrecisionBridge:
        return self.strategy.precision_plugin


class Connection(NamedTuple):
    """A bound strategy, and those of Lightning's objects that the user gave for it."""

    core: Strategy
    late_plan: Callable[[], Plan] | None
    precision: Any
    accelerator: Accelerator | None
    environment: ClusterEnvironment | None
    checkpoint_io: CheckpointIO | None


def connect_choices(namespace: Namespace, choices: Choices) -> Connection:
    precision, environment = choices.get("precision"), choices.get("cluster")
    checkpoint_io = choices.values.pop("checkpoint_io", None)
    accelerator = translate_accelerator(namespace, choices)
    translate_cluster(namespace, choices)
    core, late_plan = _connect(choices.values | {"precision": translate_precision(namespace, precision)})
    check_precision(precision, core)
    return Connection(core, late_plan, precision, accelerator, environment, checkpoint_io)


def _connect(arguments: dict[str, Any]) -> tuple[Strategy, Callable[[], Plan] | None]:
    """Outside a job of several nodes, also what will plan it later: Lightning looks for them only at the launch."""
    try:
        return connect(**arguments), None
    except OutsideJobError:
        unplaced: dict[str, Any] = arguments | {"cluster": Unplaced()}
        return connect(**unplaced), partial(_plan_for, arguments)


def _plan_for(arguments: Mapping[str, Any]) -> Plan:
    return connect(**arguments).plan


def make_connector(
    namespace: Namespace, flags: dict[str, Any], options: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Connector | StockConnector:
    """Ours, or Lightning's own for a strategy that only Lightning can run."""
    strategy = flags["strategy"]
    for flag in ("strategy", "accelerator", "plugins"):
        for part in as_list(flags[flag]):
            namespace.refuse_other(part)
    if not isinstance(strategy, Bridge) and "strategy" not in overrides and is_foreign(namespace, strategy):
        return _pass_through(namespace, flags, options, overrides)
    return Connector(namespace, flags, options, overrides)


def _pass_through(
    namespace: Namespace, flags: dict[str, Any], options: Mapping[str, Any], overrides: Mapping[str, Any]
) -> StockConnector:
    strategy = f"strategy={shown(flags['strategy'])}"
    if options:
        raise ConfigurationError(
            f"{strategy} is Lightning's to run, so {_written(options)} would have no effect. "
            "Drop that, or choose one of rankwise's strategies."
        )
    applied = {name: value for name, value in overrides.items() if name in _FLAGS}
    _announce(_replaced(_chosen(flags), applied), applied)
    unused = {name: value for name, value in overrides.items() if name not in applied}
    rank_zero_info(
        "rankwise: %s is not one of ours, so Lightning runs it untouched, without rankwise's guarantees%s.",
        strategy,
        f" and without {_written(unused)}" if unused else "",
    )
    return cast(StockConnector, namespace.stock_connector(**flags | applied))


def _collect(
    namespace: Namespace, flags: Mapping[str, Any], options: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Choices:
    choices = Choices(_chosen(flags) | dict(options))
    claim_plugins(namespace, flags["plugins"], choices)
    if isinstance(earlier := flags["strategy"], Bridge):  # another Trainer's, which in Lightning brings its plugins
        held = {"precision": earlier.core.precision, "checkpoint_io": earlier.checkpoint_io}
        choices.values = held | choices.values | {"strategy": earlier.core}
    replaced = _replaced(choices.values, overrides)
    if "strategy" in overrides:
        choices.values["strategy"] = overrides["strategy"]
    translate_strategy(namespace, choices)
    others = {name: value for name, value in overrides.items() if name != "strategy"}
    _announce(replaced | _replaced(choices.values, others), overrides)
    choices.values.update(others)
    return choices


def _chosen(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that are not at their defaults. None, which was 1.x's default, counts as one."""
    chosen = {name: flags[name] for name in _FLAGS if flags[name] is not None and not is_auto(flags[name])}
    for name in ("sync_batchnorm", "use_distributed_sampler"):
        if chosen.get(name) in (0, 1):  # Lightning only tests their truth
            chosen[name] = bool(chosen[name])
    return {name: value for name, value in chosen.items() if name not in _DEFAULTS or value != _DEFAULTS[name]}


def _replaced(own: Mapping[str, object], overrides: Mapping[str, object]) -> dict[str, object]:
    return {name: own[name] for name, value in overrides.items() if name in own and str(own[name]) != str(value)}


def _announce(replaced: Mapping[str, object], overrides: Mapping[str, object]) -> None:
    if replaced:
        _notice_once(_written({name: overrides[name] for name in replaced}), _written(replaced))


@cache
def _notice_once(new: str, old: str) -> None:
    rank_zero_info("rankwise: using %s in place of the script's %s.", new, old)


def _written(keywords: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={shown(value)}" for name, value in keywords.items())
