"""Opening torch-xla's runtime, which a process can do once, for one set of devices."""

import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from rankwise.accelerators.xla import TPU
from rankwise.clusters.base import Topology
from rankwise.errors import ConfigurationError
from rankwise.plan import Plan
from rankwise.strategies.xla import compat
from rankwise.strategies.xla.counters import create_host_counters

# The runtime belongs to the process, so these do too. Ranks may be its threads, or its forks.
_opening = threading.Lock()
_opened_devices: dict[int, int] = {}  # by process id
_TOPOLOGY_VARIABLES = ("TPU_VISIBLE_CHIPS", "TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS")


def accelerator_of(plan: Plan) -> TPU:
    accelerator = plan.parts.accelerator
    assert isinstance(accelerator, TPU)
    return accelerator


def check_chips_are_free(plan: Plan) -> None:
    """A process keeps the TPU chips that it has opened until it ends, and cannot open others."""
    chips, torch_xla = accelerator_of(plan).chips, sys.modules.get("torch_xla")
    if not chips or torch_xla is None or not torch_xla._XLAC._xla_runtime_is_initialized():
        return
    if plan.launcher not in ("in_process", "subprocess", "external"):
        raise ConfigurationError(
            f"strategy={plan.strategy!r} starts new processes, but this one holds a TPU chip already: it has run on "
            "one device, or used an XLA tensor. Pass launcher='spawn' to the earlier run too, and keep tensors on the "
            "CPU outside the runs. In a notebook, restart the kernel first."
        )
    opened = _opened_devices.get(os.getpid(), 0)
    if plan.world_size == 1 and plan.devices[0] // chips[0] != opened // chips[0]:
        raise ConfigurationError(
            f"devices={list(plan.devices)}, but this process has opened the TPU chip of device {opened}, and cannot "
            f"open another. Pass devices=[{opened}], or launcher='spawn' to every run."
        )


def open_device(plan: Plan, topology: Topology, *, ranks_per_process: int) -> None:
    """Make this rank's device the calling thread's default."""
    accelerator, index = accelerator_of(plan), plan.devices[topology.local_rank]
    with _opening:
        os.environ.setdefault("PJRT_DEVICE", accelerator.platform)
        import torch_xla

        compat.TORCH_XLA.require()
        compat.TORCH.require()
        device = accelerator.device(index)
        if os.getpid() not in _opened_devices:
            _open_runtime(plan, topology, ranks_per_process)
            if ranks_per_process > 1:
                create_host_counters(device)
            _opened_devices[os.getpid()] = index
        torch_xla._XLAC._xla_set_default_device(str(device))
        torch_xla.manual_seed(torch.initial_seed() % 2**63, str(device))  # torch.manual_seed does not reach XLA


def _open_runtime(plan: Plan, topology: Topology, ranks_per_process: int) -> None:
    import torch_xla

    chips = accelerator_of(plan).chips
    if torch_xla._XLAC._xla_runtime_is_initialized():
        if plan.launcher != "in_process":
            raise ConfigurationError(
                f"strategy={plan.strategy!r} cannot give each rank its device, because the program has already used "
                "XLA. Keep tensors on the CPU until training starts, also at the top level of the script."
            )
    elif chips:
        chip, alone = plan.devices[topology.local_rank] // chips[0], topology.world_size == ranks_per_process
        with _topology_variables(accelerator_of(plan).variables_for(chip, alone=alone)):
            _open_tpus(topology, chip, ranks_per_process)
    else:
        _open_cpus(topology, ranks_per_process)


@contextmanager
def _topology_variables(values: Mapping[str, str]) -> Iterator[None]:
    """Only while the runtime opens: a later plan would take ours, and torch-xla's, for the user's choice of chips."""
    before = {name: os.environ[name] for name in _TOPOLOGY_VARIABLES if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in _TOPOLOGY_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(before)


def _open_tpus(topology: Topology, chip: int, ranks_per_process: int) -> None:
    import torch_xla.runtime as xr
    from torch_xla._internal import pjrt

    if topology.world_size == 1:
        pjrt.initialize_singleprocess()
        return
    pjrt.initialize_multiprocess(chip, topology.local_size // ranks_per_process)
    if xr.global_device_count() != topology.world_size:
        raise ConfigurationError(
            f"The plan has {topology.world_size} ranks, but this TPU slice has {xr.global_device_count()} devices. "
            "Pass num_nodes= for its hosts, and on each set MASTER_ADDR, MASTER_PORT and NODE_RANK."
        )


def _open_cpus(topology: Topology, ranks_per_process: int) -> None:
    import torch_xla
    import torch_xla.core.xla_model as xm

    # Also where each rank has a process to itself: it then uses one of them, and XLA's ordinal is its local rank.
    os.environ["CPU_NUM_DEVICES"] = str(topology.local_size)
    if ranks_per_process > 1:
        # A device that waits in a collective holds a thread of these pools, which by default have one a core.
        for pool in ("XLA_THREAD_POOL_SIZE", "PJRT_NPROC"):
            os.environ.setdefault(pool, str(max(16, 4 * ranks_per_process)))
        os.environ.setdefault("PJRT_CPU_ASYNC_CLIENT", "0")  # its queue may hold one device's graph behind another's
    xm.set_replication(torch_xla.device(), xm.get_xla_supported_devices() if ranks_per_process > 1 else [])
