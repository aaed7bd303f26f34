"""The built-in names, as plain data: listing them imports neither torch nor an engine."""

from typing import Any

Row = tuple[str, str, dict[str, Any]]  # "module:class", description, presets
Table = dict[str, Row]


def _family(target: str, rows: dict[str, tuple[str, dict[str, Any]]]) -> Table:
    return {name: (f"rankwise.{target}", description, presets) for name, (description, presets) in rows.items()}


def _with_aliases(table: Table, aliases: dict[str, str]) -> Table:
    return table | {
        alias: (table[name][0], f"Another name for {name}", table[name][2]) for alias, name in aliases.items()
    }


def _with_unused_parameter_forms(table: Table, *values: bool) -> Table:
    return table | {
        f"{name}_find_unused_parameters_{str(value).lower()}": (
            target,
            f"{name} with find_unused_parameters={value}",
            presets | {"find_unused_parameters": value},
        )
        for name, (target, _, presets) in table.items()
        for value in values
    }


_DDP = _family(
    "strategies.ddp:DDP",
    {
        "ddp": ("DistributedDataParallel; the other ranks rerun the script", {}),
        "ddp_spawn": ("DistributedDataParallel in new processes that return to the caller", {"launcher": "spawn"}),
        "ddp_fork": ("DistributedDataParallel in forked processes", {"launcher": "fork"}),
        "ddp_notebook": ("DistributedDataParallel for notebooks (forked)", {"launcher": "fork"}),
    },
)
_OFFLOAD = {"offload_optimizer": True, "offload_parameters": True}
_NVME = {"offload_optimizer_device": "nvme", "offload_params_device": "nvme"}
_DEEPSPEED = _family(
    "strategies.deepspeed:DeepSpeed",
    {
        "deepspeed": ("DeepSpeed, at the config's ZeRO stage or else stage 2", {}),
        "deepspeed_stage_1": ("ZeRO 1: shards optimizer state", {"stage": 1}),
        "deepspeed_stage_1_offload": ("ZeRO 1, optimizer state in CPU memory", {"stage": 1, "offload_optimizer": True}),
        "deepspeed_stage_2": ("ZeRO 2: shards optimizer state and gradients", {"stage": 2}),
        "deepspeed_stage_2_offload": ("ZeRO 2, optimizer state in CPU memory", {"stage": 2, "offload_optimizer": True}),
        "deepspeed_stage_3": ("ZeRO 3: shards optimizer state, gradients and parameters", {"stage": 3}),
        "deepspeed_stage_3_offload": ("ZeRO 3, optimizer state and parameters in CPU memory", {"stage": 3} | _OFFLOAD),
        "deepspeed_stage_3_offload_nvme": (
            "ZeRO 3, optimizer state and parameters on NVMe",
            {"stage": 3, **_OFFLOAD, **_NVME},
        ),
    },
)
_FSDP = _family(
    "strategies.fsdp:FSDP",
    {
        "fsdp": ("torch's fully_shard: shards parameters, gradients and optimizer state", {}),
        "fsdp_cpu_offload": ("fsdp with the shards in CPU memory", {"cpu_offload": True}),
        "hsdp": ("fsdp within a node, replicated across nodes", {"hybrid": True}),
    },
)
_FAIRSCALE = _family(
    "strategies.fairscale:FairScale",
    {
        "ddp_sharded": ("FairScale's OSS and ShardedDataParallel", {}),
        "ddp_sharded_spawn": ("ddp_sharded in new processes that return to the caller", {"launcher": "spawn"}),
    },
)
_XLA = _family(
    "strategies.xla:XLA",
    {
        "tpu_spawn": ("Data parallelism over TPU or XLA devices", {}),
        "tpu_spawn_debug": ("tpu_spawn that reports compilations and transfers", {"debug": True}),
    },
)

STRATEGIES = _with_aliases(
    {
        "single_device": ("rankwise.strategies.single_device:SingleDevice", "One process on one device", {}),
        "single_xla": ("rankwise.strategies.xla:SingleXLA", "One process on one TPU or XLA device", {}),
        "auto_fit": ("rankwise.estimation.auto_fit:AutoFit", "The cheapest plan that fits the devices' memory", {}),
        "horovod": ("rankwise.strategies.horovod:Horovod", "Gradients averaged over Horovod", {}),
        "ddp2": ("rankwise.strategies.ddp2:DDP2", "One batch a node, split over the node's devices", {}),
        "dp": ("rankwise.strategies.ddp2:DP", "ddp2 on one node", {}),
        **_with_unused_parameter_forms(_DDP, True, False),
        **_with_unused_parameter_forms(_FAIRSCALE, False),
        **_DEEPSPEED,
        **_FSDP,
        **_XLA,
    },
    {
        "fsdp_native": "fsdp",
        "ddp_fully_sharded": "fsdp",
        "xla": "tpu_spawn",
        "xla_debug": "tpu_spawn_debug",
        "single_tpu": "single_xla",
    },
)

ACCELERATORS: Table = {
    "cpu": ("rankwise.accelerators.cpu:CPU", "Processes that share the CPU cores", {}),
    "cuda": ("rankwise.accelerators.cuda:CUDA", "NVIDIA or AMD GPUs", {}),
    "mps": ("rankwise.accelerators.mps:MPS", "The GPU of an Apple silicon Mac", {}),
    "tpu": ("rankwise.accelerators.xla:TPU", "TPU chips, through torch-xla", {}),
    "xla": ("rankwise.accelerators.xla:XLA", "TPU chips, or else XLA's CPU devices", {}),
}

PRECISIONS = _with_aliases(
    _family(
        "precision.policy:Precision",
        {
            "32-true": ("The model's own dtype, float32 by default", {"name": "32-true"}),
            "64-true": ("float64 weights and inputs", {"name": "64-true", "dtype": "float64"}),
            "16-true": ("float16 weights and inputs", {"name": "16-true", "dtype": "float16"}),
            "bf16-true": ("bfloat16 weights and inputs", {"name": "bf16-true", "dtype": "bfloat16"}),
            "16-mixed": (
                "float16 compute, float32 weights, loss scaling",
                {"name": "16-mixed", "autocast": "float16", "scale_loss": True},
            ),
            "bf16-mixed": ("bfloat16 compute, float32 weights", {"name": "bf16-mixed", "autocast": "bfloat16"}),
        },
    ),
    {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"},
)

LAUNCHERS: Table = {
    "subprocess": ("rankwise.launchers.script:Script", "The caller is a rank, and the others rerun its script", {}),
    "spawn": ("rankwise.launchers.spawn:Spawn", "New processes, which get a pickled copy of the work", {}),
    "fork": ("rankwise.launchers.spawn:Fork", "Forks of the caller, as a notebook needs", {}),
    "ray": ("rankwise.ray.launcher:RayLauncher", "Actors on a Ray cluster, which get a pickled copy of the work", {}),
    "spark": ("rankwise.spark.launcher:SparkLauncher", "Barrier tasks on the executors of a Spark cluster", {}),
}

CLUSTERS: Table = {
    "local": ("rankwise.clusters.local:Local", "This machine, or nodes joined by MASTER_ADDR and NODE_RANK", {}),
    "torchelastic": ("rankwise.clusters.torchelastic:TorchElastic", "torchrun, or any launcher that sets RANK", {}),
    "slurm": ("rankwise.clusters.slurm:SLURM", "A SLURM step or allocation", {}),
    "mpi": ("rankwise.clusters.mpi:MPI", "mpirun or mpiexec, from Open MPI or MPICH", {}),
    "horovodrun": ("rankwise.clusters.horovodrun:Horovodrun", "horovodrun, or Horovod on Spark or Ray", {}),
    "ray": ("rankwise.clusters.ray:Ray", "A worker of Ray Train, or any other Ray task or actor", {}),
    "sagemaker": ("rankwise.clusters.sagemaker:SageMaker", "The hosts of a SageMaker training job", {}),
}
