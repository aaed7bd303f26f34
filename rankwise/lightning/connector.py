"""What Lightning's Trainer builds in place of its own accelerator connector."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache
from typing import Any

from rankwise.clusters.ray import is_train_worker
from rankwise.connector.flags import is_auto
from rankwise.errors import ConfigurationError
from rankwise.lightning.bridge import Bridge, ParallelBridge, SingleDeviceBridge
from rankwise.lightning.internals.checkpoints.ray_train import pass_prepare_trainer
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.stock_strategies import is_foreign, translate_strategy
from rankwise.lightning.internals.stock_types import StockConnector
from rankwise.lightning.translation.choices import Choices, shown
from rankwise.lightning.translation.connection import Connection, connect_choices
from rankwise.lightning.translation.plugins import as_list, claim_plugins
from rankwise.rank_zero import rank_zero_info

# Lightning passes these on every call, so they cannot be told from a choice.
_DEFAULTS = {"num_nodes": 1, "sync_batchnorm": False, "use_distributed_sampler": True}
_FLAGS = ("strategy", "accelerator", "devices", "precision", *_DEFAULTS)


class Connector:
    """Holds the bridge, and what Lightning and libraries read from a connector."""

    def __init__(self, namespace: Namespace, connection: Connection, torch_flags: dict[str, Any]) -> None:
        core, precision = connection.core, connection.precision
        if isinstance(precision, namespace.module("plugins").BitsandbytesPrecision) and core.device.type != "cuda":
            raise ConfigurationError(
                f"{shown(precision)} needs CUDA GPUs, and the accelerator is {core.plan.accelerator!r}. "
                "Pass accelerator='cuda', or drop the plugin."
            )
        namespace.set_torch_flags(**torch_flags)
        kind = ParallelBridge if core.needs.several_devices else SingleDeviceBridge
        self.strategy = bridge = kind(connection, namespace)
        bridge.launcher.torch_flags = torch_flags
        if is_train_worker(os.environ):
            pass_prepare_trainer(type(bridge), type(bridge.cluster_environment))
        self.accelerator = bridge.accelerator
        self.cluster_environment = bridge.cluster_environment
        self.precision_plugin = bridge.precision_plugin
        self.use_distributed_sampler = False  # the bridge splits the loaders, so Lightning must not
        self.is_distributed = core.world_size > 1


def make_connector(
    namespace: Namespace, flags: dict[str, Any], options: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Connector | StockConnector:
    """Ours, or Lightning's own for a strategy that only Lightning can run.

    Args:
        flags: What Lightning hands its own connector.
        options: The keywords that only ``rankwise.Trainer`` has.
        overrides: What was passed to ``register``, which wins.
    """
    refuse_mixed_namespaces(namespace, flags)
    if not isinstance(flags["strategy"], Bridge) and is_left_to_lightning(namespace, flags["strategy"], overrides):
        return namespace.stock_connector(**pass_through(flags, options, overrides))
    connection = connect_choices(namespace, collect_choices(namespace, flags, options, overrides))
    return Connector(namespace, connection, {name: flags[name] for name in ("deterministic", "benchmark")})


# The steps that Fabric's connector takes too.


def refuse_mixed_namespaces(namespace: Namespace, flags: Mapping[str, object]) -> None:
    for flag in ("strategy", "accelerator", "plugins"):
        for part in as_list(flags[flag]):
            namespace.refuse_other(part)


def is_left_to_lightning(namespace: Namespace, strategy: object, overrides: Mapping[str, object]) -> bool:
    return "strategy" not in overrides and is_foreign(namespace, strategy)


def pass_through(flags: dict[str, Any], options: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The flags for Lightning's own connector."""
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
    return flags | applied


def collect_choices(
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
