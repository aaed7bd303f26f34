"""From flags and the environment to a plan, and from the plan to a strategy."""

import os
from collections.abc import Sequence
from typing import Any

from rankwise.accelerators import Accelerator
from rankwise.clusters import Cluster
from rankwise.connector.flags import Flags
from rankwise.connector.machine import Machine
from rankwise.connector.resolution import choose, resolve
from rankwise.precision import Precision
from rankwise.strategies import Strategy

__all__ = ["Flags", "Machine", "connect", "resolve"]


def connect(
    *,
    strategy: str | Strategy = "auto",
    accelerator: str | Accelerator = "auto",
    devices: int | str | Sequence[int] = "auto",
    num_nodes: int | None = None,
    precision: int | str | Precision | None = None,
    sync_batchnorm: bool = False,
    cluster: str | Cluster = "auto",
    **options: Any,
) -> Strategy:
    """The strategy for these flags, here. Its ``plan`` says what was chosen, and its ``launch`` starts the ranks.

    ``options`` are the fields of ``rankwise.options.Options``. Bad input raises ``ConfigurationError``.
    """
    flags = Flags(
        strategy=strategy,
        accelerator=accelerator,
        devices=devices,
        num_nodes=num_nodes,
        precision=precision,
        sync_batchnorm=sync_batchnorm,
        cluster=cluster,
        options=options,
    )
    chosen, plan = choose(flags, os.environ, Machine.detect())
    return chosen.bind(plan)
