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
    """A strategy for a plain loop. Its ``plan`` says what was chosen, and its ``launch`` starts the ranks.

    Args:
        strategy: A name, such as "fsdp", or an instance. "auto" gives DDP on several CPUs or GPUs.
        accelerator: "cpu", "gpu", "tpu" or another name. "auto" takes the first kind of device that it finds.
        devices: How many devices each node uses, or their indices. "auto" follows the cluster.
        num_nodes: By default, as many as the cluster has started.
        precision: A name, such as "bf16-mixed". By default "32-true".
        sync_batchnorm: Take BatchNorm's statistics over all ranks.
        cluster: A name, such as "slurm". "auto" detects it from the environment.
        **options: The fields of ``rankwise.options.Options``.

    Raises:
        ConfigurationError: The flags cannot work together, or on this machine.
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
