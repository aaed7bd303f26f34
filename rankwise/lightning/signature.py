"""The Trainer's signature: written out for editors, and taken from the installed Lightning at run time."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import fields
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_type_hints

from rankwise.accelerators import Accelerator
from rankwise.clusters import Cluster
from rankwise.options import Options
from rankwise.precision import Precision
from rankwise.strategies import Strategy

# LightningCLI passes every default explicitly, so each default has to mean "not given".
OWN_KEYWORDS: dict[str, Any] = {
    "cluster": "auto",
    **{option.name: None for option in fields(Options) if option.name != "use_distributed_sampler"},
    "requeue_signal": "auto",  # None turns requeueing off
}
_ALSO_ACCEPTED: dict[str, Any] = {
    "accelerator": Accelerator,
    "strategy": Strategy,
    "precision": str,
    "plugins": Precision | Cluster | list[Precision | Cluster],
}
_OWN_TYPES: dict[str, Any] = {"cluster": str | Cluster, "requeue_signal": str | int | None}


def extended_signature(stock_init: Callable[..., None]) -> inspect.Signature:
    """Lightning's parameters, then ours. The flags of Lightning 1.x are accepted, but not advertised."""
    parameter, stock = inspect.Parameter, inspect.signature(stock_init)
    parameters = dict(stock.parameters)
    for name, kind in _ALSO_ACCEPTED.items():
        parameters[name] = parameters[name].replace(annotation=parameters[name].annotation | kind)
    types = {name: kind | None for name, kind in get_type_hints(Options).items()} | _OWN_TYPES
    for name, default in OWN_KEYWORDS.items():
        parameters[name] = parameter(name, parameter.KEYWORD_ONLY, default=default, annotation=types[name])
    return stock.replace(parameters=[*parameters.values(), parameter("lightning_1_flags", parameter.VAR_KEYWORD)])


class Keywords:
    """What editors and type checkers see. ``Any`` stands for classes that each namespace has its own of."""

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            accelerator: str | Any = "auto",
            strategy: str | Any = "auto",
            devices: list[int] | str | int = "auto",
            num_nodes: int = 1,
            precision: int | str | None = None,
            logger: bool | Any | Iterable[Any] | None = None,
            callbacks: list[Any] | Any | None = None,
            fast_dev_run: int | bool = False,
            max_epochs: int | None = None,
            min_epochs: int | None = None,
            max_steps: int = -1,
            min_steps: int | None = None,
            max_time: str | timedelta | dict[str, int] | None = None,
            limit_train_batches: int | float | None = None,
            limit_val_batches: int | float | None = None,
            limit_test_batches: int | float | None = None,
            limit_predict_batches: int | float | None = None,
            overfit_batches: int | float = 0.0,
            val_check_interval: int | float | str | timedelta | dict[str, int] | None = None,
            check_val_every_n_epoch: int | None = 1,
            num_sanity_val_steps: int | None = None,
            log_every_n_steps: int | None = None,
            enable_checkpointing: bool | None = None,
            enable_progress_bar: bool | None = None,
            enable_model_summary: bool | None = None,
            accumulate_grad_batches: int = 1,
            gradient_clip_val: int | float | None = None,
            gradient_clip_algorithm: str | None = None,
            deterministic: bool | Literal["warn"] | None = None,
            benchmark: bool | None = None,
            inference_mode: bool = True,
            use_distributed_sampler: bool = True,
            profiler: str | Any | None = None,
            detect_anomaly: bool = False,
            barebones: bool = False,
            plugins: list[Any] | Any | None = None,
            sync_batchnorm: bool = False,
            reload_dataloaders_every_n_epochs: int = 0,
            default_root_dir: str | Path | None = None,
            enable_autolog_hparams: bool = True,
            model_registry: str | None = None,
            cluster: str | Cluster = "auto",
            launcher: str | None = None,
            timeout: float | timedelta | None = None,
            report_after: float | timedelta | None = None,
            process_group_backend: str | None = None,
            gpu_memory_limit: float | None = None,
            memory_limit: int | str | None = None,
            global_batch_size: int | None = None,
            micro_batch_size: int | None = None,
            exact_eval: bool | None = None,
            exact_lists: bool | None = None,
            gather_predictions: bool | None = None,
            shard_streams: bool | None = None,
            checkpoint_format: str | None = None,
            requeue_signal: str | int | None = "auto",
            max_restarts: int | None = None,
            min_nodes: int | None = None,
            shared_memory: bool | None = None,
            fused_optimizer: bool | None = None,
            check_replicas: bool | None = None,
            timeline: str | Path | None = None,
            **lightning_1_flags: Any,
        ) -> None: ...
