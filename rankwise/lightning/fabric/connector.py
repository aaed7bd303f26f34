"""Fabric's flags as a bridge."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rankwise.lightning.connector import _collect, _pass_through, connect_choices
from rankwise.lightning.exceptions import as_lightnings_too
from rankwise.lightning.fabric.bridge import FabricBridge, bridge_for
from rankwise.lightning.internals.fabric.namespace import FabricNamespace
from rankwise.lightning.internals.stock_strategies import is_foreign
from rankwise.lightning.translation.plugins import as_list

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
        for flag in ("strategy", "accelerator", "plugins"):
            for part in as_list(flags[flag]):
                namespace.refuse_other(part)
        own = namespace.with_command_line(flags) | _ONLY_IN_A_TRAINER
        given = own["strategy"]
        own["strategy"] = given.core if isinstance(given, FabricBridge) else namespace.as_in_a_trainer(given)
        if "strategy" not in overrides and is_foreign(namespace, own["strategy"]):
            applied: Any = _pass_through(namespace, own | {"strategy": given}, options, overrides)
            return {name: applied[name] if name in overrides else value for name, value in flags.items()}
        choices = _collect(namespace, own, options, overrides)
        kind, stock = None if "strategy" in overrides else type(given), namespace.fabric("strategies")
        if kind is stock.DataParallelStrategy:
            choices.values["strategy"] = "dp"
        core, late_plan, _, accelerator, environment, checkpoint_io = connect_choices(namespace, choices)
        bridge = bridge_for(core, namespace, accelerator, environment)
        bridge.launcher.late_plan = late_plan
        if kind is stock.ModelParallelStrategy:
            bridge.models.parallelize = namespace.parallelize_function(given)
        if checkpoint_io is not None:
            bridge.checkpoint_io = checkpoint_io
        # A script that was written for one device has no reason to call launch().
        bridge.launcher.is_implicit |= not _DECIDE_THE_RANKS.isdisjoint(overrides)
        return bridge
