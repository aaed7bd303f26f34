"""The config that DeepSpeed is given: the user's, with everything that the plan and the loop decide filled in."""

from __future__ import annotations

import copy
from typing import Any

import torch

from rankwise.strategies.deepspeed.checks import ACCUMULATION, MICRO_BATCH
from rankwise.strategies.deepspeed.config_file import Config
from rankwise.strategies.deepspeed.settings import AUTO, ZERO, Settings

_LIGHTNING_BUCKET = 200_000_000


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


def engine_config(settings: Settings, dtype: torch.dtype, *, elements: int | None = None) -> Config:
    """For an engine whose weights have ``dtype``, in a model of so many ``elements``."""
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
    if elements is not None:
        # Buckets are allocated at their full size, however small the model.
        zero.setdefault("reduce_bucket_size", min(_LIGHTNING_BUCKET, elements + 4096))
    zero.setdefault("allgather_bucket_size", _LIGHTNING_BUCKET)
    return config


def _without_auto(value: Any) -> Any:
    """What is left on "auto" takes DeepSpeed's default."""
    if not isinstance(value, dict):
        return value
    return {key: _without_auto(item) for key, item in value.items() if item is not None and item != AUTO}
