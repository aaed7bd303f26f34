"""Refusing what cannot run, before anything starts."""

import torch.distributed as dist
from packaging.version import InvalidVersion, Version

from rankwise import builtin
from rankwise.accelerators import Accelerator
from rankwise.clusters import Layout
from rankwise.clusters.sagemaker import import_smddp
from rankwise.collectives.torch_group import uses_nccl
from rankwise.connector.flags import DeviceChoice
from rankwise.connector.machine import Machine
from rankwise.errors import ConfigurationError, suggest
from rankwise.options import Options
from rankwise.plan import Plan
from rankwise.strategies import Needs

# More processes than this on the CPU is a typo, and would exhaust the machine's memory before it said so.
_RANKS_PER_CORE = 4
_RANKS_ON_ANY_MACHINE = 16


def check_packages(strategy: str, needs: Needs, machine: Machine) -> None:
    for package in needs.packages:
        found = machine.version_of(package.name)
        if found is None or _is_older(found, package.minimum):
            raise ConfigurationError(
                f"strategy={strategy!r} needs {package.name} {package.minimum} or newer, and "
                f"{'it is not' if found is None else f'{found} is'} installed. Run: {package.install}"
            )


def _is_older(found: str, minimum: str) -> bool:
    try:
        return Version(Version(found).base_version) < Version(minimum)
    except InvalidVersion:  # a local build with a free-form version: let it try
        return False


def check_needs(plan: Plan, needs: Needs) -> None:
    strategy = f"strategy={plan.strategy!r}"
    is_plugin = plan.accelerator not in builtin.ACCELERATORS
    if plan.accelerator not in needs.accelerators and not (is_plugin and needs.plugin_accelerators):
        raise ConfigurationError(
            f"{strategy} does not run on accelerator={plan.accelerator!r}. Use one of {', '.join(needs.accelerators)}, "
            "or strategy='auto'."
        )
    if needs.precisions is not None and plan.precision not in needs.precisions:
        raise ConfigurationError(
            f"{strategy} cannot do precision={plan.precision!r}. Use one of {', '.join(needs.precisions)}."
        )
    if plan.num_nodes > 1 and not needs.several_nodes:
        raise ConfigurationError(
            f"{strategy} runs on one node, and this job has {plan.num_nodes} ({plan.cluster}). "
            "Use strategy='auto', or one node."
        )
    if plan.world_size > 1 and not needs.several_devices:
        raise ConfigurationError(
            f"{strategy} runs on one device, and this job has {plan.world_size} ranks ({plan.cluster}). "
            "Use strategy='auto', or one device."
        )


def check_options(plan: Plan) -> None:
    options = plan.options
    if options.memory_limit is not None and plan.distributed_type != "auto_fit":
        raise ConfigurationError(
            f"memory_limit={options.memory_limit} is what strategy='auto_fit' plans for, and has no effect under "
            f"strategy={plan.strategy!r}. Use 'auto_fit', or drop it."
        )
    if options.micro_batch_size and not options.global_batch_size:
        raise ConfigurationError(
            f"micro_batch_size={options.micro_batch_size} divides the steps of global_batch_size, which is not set. "
            "Set that too, or lower the loader's batch_size."
        )


def check_backend(plan: Plan) -> None:
    backend = plan.options.process_group_backend
    if backend is None or plan.remote:  # whose ranks may have another build of torch
        return
    if backend == "smddp":
        import_smddp()
    known = [
        name
        for name in dist.Backend.backend_list
        if name not in ("undefined", "fake") and dist.is_backend_available(name)
    ]
    per_device = [part.rpartition(":")[2] for part in str(backend).split(",")]  # as in "cpu:gloo,cuda:nccl"
    if not set(per_device) <= set(known):
        raise ConfigurationError(
            f"process_group_backend={backend!r} is not in this build of torch. {suggest(str(backend), known)}"
        )
    if backend.startswith("nccl") and plan.accelerator != "cuda":
        raise ConfigurationError(
            f"process_group_backend={backend!r} carries only CUDA tensors, and the accelerator is "
            f"{plan.accelerator!r}. Use 'gloo', or drop the option."
        )


def check_process_count(
    flag: object, choice: DeviceChoice, accelerator: Accelerator, layout: Layout, machine: Machine
) -> None:
    if choice.indices is not None:
        raise ConfigurationError(
            f"devices={flag!r} picks devices by index, and accelerator={accelerator.name!r} has none to pick. "
            f"Pass the number of processes, as in devices={choice.count}."
        )
    limit = max(_RANKS_ON_ANY_MACHINE, _RANKS_PER_CORE * machine.cores)
    if not layout.external and layout.topology.local_size > limit:
        raise ConfigurationError(
            f"devices={flag!r} would start {layout.topology.local_size} processes on {machine.cores} CPU cores. "
            f"Ask for at most {limit}; more than {machine.cores} gains no speed."
        )


def check_devices_exist(
    flag: object, choice: DeviceChoice, accelerator: Accelerator, ranks: int, options: Options, machine: Machine
) -> None:
    count = machine.count(accelerator)
    found = f"this process sees {count} {accelerator.name} device{'' if count == 1 else 's'}"
    if choice.indices is None:
        if ranks > count:
            raise ConfigurationError(
                f"devices={flag!r} puts {ranks} ranks on this node, but {found}. "
                f"Run at most {count} a node, or make more visible (CUDA_VISIBLE_DEVICES, for GPUs)."
            )
        return
    if max(choice.indices) >= count:
        raise ConfigurationError(
            f"devices={flag!r} names index {max(choice.indices)}, but {found}. Use indices from 0 to {count - 1}: "
            "they count within CUDA_VISIBLE_DEVICES."
        )
    if len(choice.indices) != ranks:
        raise ConfigurationError(
            f"devices={flag!r} names {len(choice.indices)} devices, but this node has {ranks} ranks. Name one a rank."
        )
    if len(set(choice.indices)) < ranks and uses_nccl(options.process_group_backend or "nccl"):
        raise ConfigurationError(
            f"devices={flag!r} names a device twice, which NCCL cannot serve. "
            "Name each once, or pass process_group_backend='gloo' to let ranks share a card."
        )
