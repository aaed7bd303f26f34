"""The config that DeepSpeed is given: the user's, with everything that the plan and the loop decide filled in."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from rankwise.strategies.deepspeed.checks import ACCUMULATION, MICRO_BATCH
from rankwise.strategies.deepspeed.config_file import Config
from rankwise.strategies.deepspeed.settings import AUTO, ZERO, Settings

_LIGHTNING_BUCKET = 200_000_000
_SMALLEST_BUCKET = 1_000_000


def batch_sizes(settings: Settings, *, loader: int | None, accumulation: int, ranks: int, is_derived: bool) -> Config:
    """The three sizes that DeepSpeed wants. ``loader`` is None where the batch size is not known.

    With ``is_derived``, ``global_batch_size`` decides the step's rows, which need not be this product.
    """
    if loader is not None:
        settings.agree(MICRO_BATCH, loader, f"the training loader has batch_size={loader}")
    stated_total = settings.get("train_batch_size", 0)
    micro = loader or settings.get(MICRO_BATCH) or max(1, stated_total // (accumulation * ranks))
    total = micro * accumulation * ranks
    if not is_derived:
        product = f"batch size {micro} x accumulation {accumulation} x {ranks} ranks is {total}"
        settings.agree("train_batch_size", total, product)
    return {MICRO_BATCH: micro, ACCUMULATION: accumulation, "train_batch_size": total}


def buffer_sizes(elements: int, ranks: int) -> dict[str, int]:
    """In elements, for a model of so many. DeepSpeed's defaults, the limits here, hold a billion parameters whole."""
    bucket = max(elements // (16 * ranks), _SMALLEST_BUCKET)
    return {
        "reduce_bucket_size": min(bucket, _LIGHTNING_BUCKET, elements + 4096),  # it is allocated at its full size
        "stage3_prefetch_bucket_size": min(bucket, 50_000_000),
        "stage3_max_reuse_distance": min(2 * bucket, 1_000_000_000),
        "stage3_max_live_parameters": min(4 * bucket, 1_000_000_000),
        "sub_group_size": min(2 * bucket, 1_000_000_000),
    }


def engine_config(settings: Settings, dtype: torch.dtype, *, buffers: Mapping[str, int] | None = None) -> Config:
    """For an engine whose weights have ``dtype``. ``buffers`` are the sizes that hold where the user gave none."""
    config: Config = _without_auto(copy.deepcopy(settings.config))
    # We build the optimizer and the scheduler, and enter autocast, ourselves.
    for key in ("optimizer", "scheduler", "torch_autocast", "train_batch_size", "managed_gradient_accumulation"):
        config.pop(key, None)
    config.setdefault("fp16", {})["enabled"] = dtype is torch.float16
    config.setdefault("bf16", {})["enabled"] = dtype is torch.bfloat16
    config.setdefault(MICRO_BATCH, 1)
    config["gradient_clipping"] = 0  # DeepSpeed clips at 1.0 unless told otherwise
    config["zero_allow_untested_optimizer"] = True  # it sees only our ProxyOptimizer
    config["zero_force_ds_cpu_optimizer"] = False
    # DeepSpeed's throughput timer synchronises the GPU twice a step.
    config.setdefault("timers", {"throughput": {"enabled": "steps_per_print" in config}})
    zero = config[ZERO]
    if settings.stage == 1:
        zero["overlap_comm"] = False  # with it, gradients from a step's earlier batches can miss the reduction
    elif not settings.is_users:
        zero.setdefault("overlap_comm", True)
    for key, size in (buffers or {}).items():
        if (settings.stage == 3 or key == "reduce_bucket_size") and key.removeprefix("stage3_") not in zero:
            zero.setdefault(key, size)
    zero.setdefault("allgather_bucket_size", _LIGHTNING_BUCKET)
    return config


def _without_auto(value: object) -> Any:
    """What is left on "auto" takes DeepSpeed's default."""
    if not isinstance(value, dict):
        return value
    return {key: _without_auto(item) for key, item in value.items() if item is not None and item != AUTO}
