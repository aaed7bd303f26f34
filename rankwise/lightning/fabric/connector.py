"""Fabric's flags as a bridge."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rankwise.lightning.connector import collect_choices, is_left_to_lightning, pass_through, refuse_mixed_namespaces
from rankwise.lightning.exceptions import as_lightnings_too
from rankwise.lightning.fabric.bridge import FabricBridge, kind_for
from rankwise.lightning.internals.fabric.namespace import FabricNamespace
from rankwise.lightning.translation.connection import connect_choices

_ONLY_IN_A_TRAINER = {"sync_batchnorm": None, "use_distributed_sampler": None}
_DECIDE_THE_RANKS = {"strategy", "accelerator", "devices", "num_nodes"}


def connect_fabric(
    namespace: FabricNamespace, flags: Mapping[str, Any], options: Mapping[str, Any], overrides: Mapping[str, Any]
) -> FabricBridge | dict[str, Any]:
    """Ours or, for a strategy that only Lightning can run, the arguments for its own constructor.

    Args:
        flags: The arguments of Lightning's ``Fabric``.
        options: The keywords that only ``rankwise.Fabric`` has.
        overrides: What was passed to ``register``, which wins.
    """
    with as_lightnings_too(namespace):
        refuse_mixed_namespaces(namespace, flags)
        own = namespace.with_command_line(flags) | _ONLY_IN_A_TRAINER
        given = own["strategy"]
        own["strategy"] = given.core if isinstance(given, FabricBridge) else namespace.as_in_a_trainer(given)
        if is_left_to_lightning(namespace, own["strategy"], overrides):
            applied = pass_through(own | {"strategy": given}, options, overrides)
            return {name: applied[name] if name in overrides else value for name, value in flags.items()}
        choices = collect_choices(namespace, own, options, overrides)
        kind, stock = None if "strategy" in overrides else type(given), namespace.fabric("strategies")
        if kind is stock.DataParallelStrategy:
            choices.values["strategy"] = "dp"
        connection = connect_choices(namespace, choices)
        bridge = kind_for(connection.core)(connection, namespace)
        if kind is stock.ModelParallelStrategy:
            bridge.models.parallelize = namespace.parallelize_function(given)
        # A script that was written for one device has no reason to call launch().
        bridge.launcher.is_implicit |= not _DECIDE_THE_RANKS.isdisjoint(overrides)
        return bridge
