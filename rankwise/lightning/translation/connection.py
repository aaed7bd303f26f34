"""From the choices of a Trainer or a Fabric to a strategy with its plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from rankwise.clusters.local import Unplaced
from rankwise.connector import connect
from rankwise.errors import OutsideJobError
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.stock_types import Accelerator, CheckpointIO, ClusterEnvironment
from rankwise.lightning.translation.accelerators import translate_accelerator
from rankwise.lightning.translation.choices import Choices
from rankwise.lightning.translation.clusters import EnvironmentCluster, translate_cluster
from rankwise.lightning.translation.precisions import check_precision, translate_precision
from rankwise.plan import Plan
from rankwise.strategies import Strategy


class Connection(NamedTuple):
    """A bound strategy, and those of Lightning's objects that the user gave for it."""

    core: Strategy
    late_plan: Callable[[], Plan] | None
    precision: object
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
    if isinstance(cluster := core.plan.parts.cluster, EnvironmentCluster):  # also one that was detected
        environment = cluster.environment
    elif not isinstance(environment, namespace.module("plugins").ClusterEnvironment):
        environment = None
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
