"""Refusing configs that cannot run, or that contradict the plan or the loop. None of this imports DeepSpeed."""

from __future__ import annotations

import math
import os
from pathlib import Path

import torch

from rankwise.errors import ConfigurationError, suggest
from rankwise.plan import Plan
from rankwise.strategies.deepspeed import config_keys
from rankwise.strategies.deepspeed.settings import OFFLOAD_OPTIMIZER, OFFLOAD_PARAMETERS, ZERO, Settings
from rankwise.strategies.needs import Workload

MICRO_BATCH = "train_micro_batch_size_per_gpu"
ACCUMULATION = "gradient_accumulation_steps"

# By reason, the settings that we cannot serve, each with the value that turns it off.
_UNSUPPORTED: dict[str, dict[str, object]] = {
    "rankwise drives DeepSpeed for data parallelism only": {
        "tensor_parallel.autotp_size": 1,
        "sequence_parallel_size": 1,
        "expert_parallel.enabled": False,
        "pipeline": {},
        "hybrid_engine.enabled": False,
        "compile.deepcompile": False,
        "autotuning.enabled": False,
    },
    "the loop and its loaders are not DeepSpeed's": {"data_efficiency.enabled": False, "dataloader_drop_last": False},
    "that needs DeepSpeed to own the optimizer": {
        f"{ZERO}.zenflow": {},
        f"{ZERO}.reflow": {},
        f"{OFFLOAD_OPTIMIZER}.super_offload": False,
        f"{OFFLOAD_OPTIMIZER}.ratio": 1,
        f"{OFFLOAD_OPTIMIZER}.pipeline_read": False,
        f"{OFFLOAD_OPTIMIZER}.pipeline_write": False,
    },
    "weights would no longer have an exact float32 master copy": {
        "fp16.fp16_master_weights_and_grads": False,
        "bf16.bf16_master_weights_and_grads": False,
        "bf16.bf16_optimizer_states": False,
        f"{ZERO}.zero_quantized_nontrainable_weights": False,
        "weight_quantization": {},
    },
    "precision= decides the dtypes": {"fp16.auto_cast": False, "data_types.buffer_dtype": None},
    "gradients are averaged over the ranks, as one process would": {"gradient_allreduce_op": "mean"},
}


def check_settings(settings: Settings) -> None:
    source = settings.source
    config_keys.check_plain_blocks(settings)
    stage = settings.get(f"{ZERO}.stage")
    if type(stage) is not int or stage not in range(4):
        raise ConfigurationError(f"{source} has stage={stage!r}, which is no ZeRO stage. Use 0, 1, 2 or 3.")
    for reason, offs in _UNSUPPORTED.items():
        for path, off in offs.items():
            value = settings.get(path)
            if value is not None and value != off and (path, value) != ("tensor_parallel.autotp_size", 0):
                raise ConfigurationError(f"{source} has {path}={value!r}, but {reason}. Remove it.")
    for path in ("train_batch_size", MICRO_BATCH, ACCUMULATION):
        value = settings.get(path, 1)
        if type(value) is not int or value < 1:
            raise ConfigurationError(f'{source} has {path}={value!r}. Give a whole number above 0, or "auto".')
    limit = settings.get("gradient_clipping", 0)
    if type(limit) not in (int, float) or limit < 0:
        raise ConfigurationError(f'{source} has gradient_clipping={limit!r}. Give a number, 0 for none, or "auto".')
    for name in ("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale"):
        value = settings.get(f"fp16.{name}", 1)
        if type(value) not in (int, float) or not 0 <= value <= (127 if name == "initial_scale_power" else math.inf):
            raise ConfigurationError(
                f"{source} has fp16.{name}={value!r}. Give a number, 0 or more (and at most 127 for a power)."
            )
    for path in ("fp16.enabled", "bf16.enabled", "torch_autocast.enabled"):
        if not isinstance(settings.get(path, False), bool):
            raise ConfigurationError(f'{source} has {path}={settings.get(path)!r}. Give true, false or "auto".')
    _check_offload(settings)


def _check_offload(settings: Settings) -> None:
    for section, what, lowest in ((OFFLOAD_OPTIMIZER, "optimizer state", 1), (OFFLOAD_PARAMETERS, "parameters", 3)):
        device = settings.offload_device(section)
        if device not in (None, "cpu", "nvme"):
            raise ConfigurationError(
                f"{settings.source} offloads {what} to {device!r}. {suggest(str(device), ['cpu', 'nvme', 'none'])}"
            )
        needed = 3 if device == "nvme" else lowest
        if device and settings.stage < needed:
            raise ConfigurationError(
                f"{settings.source} offloads {what} to {device}, which stage {settings.stage} cannot do. "
                f"Use stage={needed}, or turn that offload off."
            )


def check_plan(settings: Settings, plan: Plan) -> None:
    precision = plan.parts.precision
    flag = f"precision={plan.precision!r}"
    if precision.compute_dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ConfigurationError(
            f"strategy={plan.strategy!r} cannot do {flag}: DeepSpeed's master weights are float32. "
            "Use precision='32-true', or strategy='ddp' or 'fsdp'."
        )
    is_half, is_bfloat = precision.compute_dtype is torch.float16, precision.compute_dtype is torch.bfloat16
    if settings.get("torch_autocast.enabled"):
        if precision.autocast is not torch.bfloat16:
            raise settings.contradiction("torch_autocast.enabled", f"{flag}, and it needs 'bf16-mixed'")
        if str(settings.get("torch_autocast.dtype", "bfloat16")).removeprefix("torch.") not in ("bfloat16", "bf16"):
            raise settings.contradiction("torch_autocast.dtype", flag)
        is_bfloat, flag = False, f"{flag} with torch_autocast"
    settings.agree("fp16.enabled", is_half, flag)
    settings.agree("bf16.enabled", is_bfloat, flag)
    if is_bfloat and settings.stage == 1 and settings.get("data_types.grad_accum_dtype", "bf16") != "bf16":
        raise settings.contradiction("data_types.grad_accum_dtype", "only stages 2 and 3 can do that here")
    if is_half and settings.stage and plan.accelerator == "cpu" and not cpu_has_fp16():
        raise ConfigurationError(
            f"strategy={plan.strategy!r} cannot do {flag} here: DeepSpeed needs float16 instructions, which this "
            "CPU lacks. Use precision='bf16-mixed' or '32-true'."
        )
    for section in (OFFLOAD_OPTIMIZER, OFFLOAD_PARAMETERS):
        folder = str(settings.get(f"{section}.nvme_path"))
        if settings.offload_device(section) == "nvme" and not (Path(folder).is_dir() and os.access(folder, os.W_OK)):
            raise ConfigurationError(
                f"nvme_path={folder!r} is not a folder that this process can write to. "
                "Create it on a fast local disk, or pass DeepSpeed(nvme_path=...)."
            )


def cpu_has_fp16() -> bool:
    """The test that DeepSpeed's CPU accelerator makes."""
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported())


def check_loop(settings: Settings, workload: Workload, global_batch_size: int | None) -> None:
    if not workload.training:
        return
    if global_batch_size is not None:
        settings.agree("train_batch_size", global_batch_size, f"global_batch_size={global_batch_size}")
        if settings.get(ACCUMULATION, 1) != 1 and settings.get(ACCUMULATION) != workload.accumulation:
            raise settings.contradiction(
                ACCUMULATION, f"accumulation follows from global_batch_size={global_batch_size}"
            )
    elif workload.accumulation is None:
        settings.agree(ACCUMULATION, 1, "a plain loop accumulates by itself, under strategy.accumulate()")
    else:
        settings.agree(ACCUMULATION, workload.accumulation, f"accumulate_grad_batches={workload.accumulation}")
    if workload.clip_norm is not None:
        settings.agree("gradient_clipping", workload.clip_norm, f"gradient_clip_val={workload.clip_norm}")
    if workload.clip_value is not None and settings.get("gradient_clipping"):
        raise settings.contradiction(
            "gradient_clipping", f"gradient_clip_val={workload.clip_value} clips by value, not by norm"
        )
