"""Lightning's own strategy objects as ours. They keep most of their arguments under private names."""

import copy
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import constants
from torch.distributed.fsdp import BackwardPrefetch

from rankwise import strategies
from rankwise.errors import ConfigurationError
from rankwise.lightning.internals import stock_types
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.stock_classes import ray_class_of
from rankwise.lightning.translation.accelerators import stock_name
from rankwise.lightning.translation.choices import Choices
from rankwise.rank_zero import rank_zero_warn
from rankwise.registry import STRATEGIES

Translator = Callable[[Any, Choices, str], strategies.Strategy | str]
_LAUNCHERS = {"spawn": "spawn", "forkserver": "spawn", "fork": "fork"}
_DEEPSPEED_KEPT = (
    *("loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale"),
    *("remote_device", "load_full_weights", "exclude_frozen_parameters"),
)
_DEEPSPEED_GENERATED = {"activation_checkpointing", "aio", "zero_allow_untested_optimizer", "zero_optimization"}
_SHARDING: dict[str, dict[str, Any]] = {
    "FULL_SHARD": {},
    "SHARD_GRAD_OP": {"reshard_after_forward": False},
    "NO_SHARD": {"shard_size": 1},
    "HYBRID_SHARD": {"hybrid": True},
    "_HYBRID_SHARD_ZERO2": {"hybrid": True, "reshard_after_forward": False},
}
# Options that only tune the first FSDP, with the values that describe what fully_shard does in any case.
_FSDP_TUNING: dict[str, tuple[Any, ...]] = {
    "use_orig_params": (True,),
    "sync_module_states": (True, False),
    "limit_all_gathers": (True,),
    "forward_prefetch": (False,),
    "backward_prefetch": (BackwardPrefetch.BACKWARD_PRE,),
}
_MIXED = {torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}
_NOT_IN_FULLY_SHARD = "rankwise shards with torch's fully_shard, which has no such option."


def is_foreign(namespace: Namespace, strategy: object) -> bool:
    """Whether this instance or name stands for a Lightning strategy that we have no counterpart of."""
    stock = namespace.module("strategies")
    if not isinstance(strategy, str):
        return isinstance(strategy, stock.Strategy) and _translator(namespace, strategy) is None
    name = strategy.lower()
    if name not in stock.StrategyRegistry:
        return False
    maker = getattr(stock.StrategyRegistry[name]["strategy"], "__module__", "")
    return name not in STRATEGIES or not maker.startswith(f"{namespace.name}.")


def translate_strategy(namespace: Namespace, choices: Choices) -> None:
    """Put ours in place of one of Lightning's instances, and claim the other choices that it holds."""
    given = choices.get("strategy")
    if (translate := _translator(namespace, given)) is None:
        return
    source = f"strategy={type(given).__name__}(...)"
    held = {
        "precision": given._precision_plugin,
        "checkpoint_io": given._checkpoint_io,
        "cluster": getattr(given, "cluster_environment", None),
        "process_group_backend": getattr(given, "_process_group_backend", None),
    }
    if (timeout := getattr(given, "_timeout", None)) != constants.default_pg_timeout:
        held["timeout"] = timeout
    for name, value in held.items():
        if value is not None:
            choices.claim(name, value, source)
    devices = getattr(given, "parallel_devices", None) or (
        [given.root_device] if hasattr(given, "_root_device") else []
    )
    if devices:
        _claim_devices([torch.device(device) for device in devices], choices, source, given._accelerator is None)
    if given._accelerator is not None:
        if (kind := stock_name(namespace, given._accelerator)) is not None:
            choices.claim("accelerator", kind, source)
            del choices.values["accelerator"]  # it agrees, and the object says more than its name
        choices.claim("accelerator", given._accelerator, source)
    choices.values["strategy"] = translate(given, choices, source)


def _translator(namespace: Namespace, strategy: object) -> Translator | None:
    """Only for exactly these classes: a subclass has behaviour of its own."""
    translators: dict[str, Translator] = {
        "DDPStrategy": _ddp,
        "DeepSpeedStrategy": _deepspeed,
        "FSDPStrategy": _fsdp,
        "ModelParallelStrategy": _model_parallel,
        "SingleDeviceStrategy": lambda *_: "single_device",
        "SingleDeviceXLAStrategy": lambda given, *_: strategies.SingleXLA(debug=given.debug),
        "XLAStrategy": _xla,
    }
    if (rays := ray_class_of(strategy)) is not None:  # they only ask Ray for the device, as our cluster does
        return translators.get(rays.removeprefix("Ray"))
    name = type(strategy).__name__
    return translators.get(name) if type(strategy) is getattr(namespace.module("strategies"), name, None) else None


def _claim_devices(devices: list[torch.device], choices: Choices, source: str, and_accelerator: bool) -> None:
    kind = devices[0].type
    if and_accelerator:
        choices.claim("accelerator", kind, source)
    indices = [device.index or 0 for device in devices]
    is_count = kind == "cpu" or (kind == "xla" and indices == list(range(len(devices))))
    choices.claim("devices", len(devices) if is_count else indices, source)


def _refusal(given: object, option: str, value: object, cause: str) -> ConfigurationError:
    return ConfigurationError(f"{type(given).__name__}({option}={value!r}) cannot be honoured: {cause}")


def _warn_unused(given: object, option: str, value: object, cause: str) -> None:
    rank_zero_warn(f"{type(given).__name__}({option}={value!r}) has no effect: {cause}")


def _ddp(given: stock_types.DDPStrategy, choices: Choices, source: str) -> strategies.Strategy:
    if given._model_averaging_period is not None:
        raise _refusal(
            given,
            "model_averaging_period",
            given._model_averaging_period,
            "rankwise's DDP keeps the replicas equal at every step. Drop it, or average the weights in a "
            "rankwise.Strategy of your own.",
        )
    if given._start_method in _LAUNCHERS:
        choices.claim("launcher", _LAUNCHERS[given._start_method], source)
    elif given._start_method != "popen":
        raise _refusal(given, "start_method", given._start_method, f"it is none of popen, {', '.join(_LAUNCHERS)}.")
    return strategies.DDP(
        comm_hook=given._ddp_comm_hook,
        comm_state=given._ddp_comm_state,
        comm_wrapper=given._ddp_comm_wrapper,
        **{name: value for name, value in given._ddp_kwargs.items() if value is not None},  # LightningCLI passes all
    )


def _xla(given: stock_types.XLAStrategy, choices: Choices, source: str) -> strategies.Strategy:
    if not given._sync_module_states:
        raise _refusal(
            given, "sync_module_states", False, "the replicas always start from rank zero's weights. Drop it."
        )
    return strategies.XLA(debug=given.debug)


def _deepspeed(given: stock_types.DeepSpeedStrategy, choices: Choices, source: str) -> strategies.Strategy:
    """Lightning has folded most arguments into a config already."""
    stock = type(given).__mro__[1] if ray_class_of(given) else type(given)  # Ray's passes on *args and **kwargs
    config, defaults = copy.deepcopy(given.config or {}), inspect.signature(stock).parameters
    options = {name: getattr(given, name) for name in _DEEPSPEED_KEPT if name in defaults}
    options = {name: value for name, value in options.items() if value != defaults[name].default}
    if isinstance(zero := config.setdefault("zero_optimization", {}), dict):
        zero.setdefault("stage", 0)  # as DeepSpeed reads it, where our default is 2
        if zero.get("reduce_bucket_size") == defaults["reduce_bucket_size"].default:
            del zero["reduce_bucket_size"]  # ours is the same, but no larger than the model
    if config.keys() - _DEEPSPEED_GENERATED == {"train_micro_batch_size_per_gpu"} and "aio" in config:
        options["logging_batch_size_per_gpu"] = config.pop("train_micro_batch_size_per_gpu")
    return strategies.DeepSpeed(config=config, logging_level=logging.getLogger("DeepSpeed").level, **options)


def _fsdp(given: stock_types.FSDPStrategy, choices: Choices, source: str) -> strategies.Strategy:
    extra = dict(given.kwargs)
    options = _SHARDING[given.sharding_strategy.name] | _fsdp_dtypes(given)
    for name in ("auto_wrap_policy", "ignored_modules", "param_init_fn"):
        if (value := extra.pop(name, None)) is not None:
            options[name] = value
    if checkpointed := given._activation_checkpointing_kwargs:
        options["activation_checkpointing_policy"] = checkpointed.get("auto_wrap_policy") or checkpointed["check_fn"]
    if (mesh := extra.pop("device_mesh", None)) is not None:
        options.pop("hybrid", None)
        options["shard_size"] = mesh[-1] if isinstance(mesh, tuple | list) else mesh.size(mesh.ndim - 1)
    for name, value in extra.items():
        if name not in _FSDP_TUNING and value is not None:
            raise _refusal(given, name, value, f"{_NOT_IN_FULLY_SHARD} Drop it.")
        if value not in _FSDP_TUNING.get(name, (None,)):
            _warn_unused(given, name, value, _NOT_IN_FULLY_SHARD)
    if choices.get("precision") is None and options.get("param_dtype") in _MIXED:
        choices.claim("precision", _MIXED[options["param_dtype"]], source)
    if given._state_dict_type == "sharded":
        choices.claim("checkpoint_format", "sharded", source)
    elif given._state_dict_type != "full":
        raise _refusal(given, "state_dict_type", given._state_dict_type, "it is neither 'full' nor 'sharded'.")
    return strategies.FSDP(cpu_offload=given.cpu_offload.offload_params, **options)


def _model_parallel(given: stock_types.ModelParallelStrategy, choices: Choices, source: str) -> strategies.Strategy:
    if not given._save_distributed_checkpoint:
        choices.claim("checkpoint_format", "single", source)
    elif choices.get("checkpoint_format") is None:  # True is its default, so it cannot be told from a choice
        choices.claim("checkpoint_format", "sharded", source)
    sizes = {"data_parallel": given._data_parallel_size, "tensor_parallel": given._tensor_parallel_size}
    return strategies.ModelParallel(**{name: size for name, size in sizes.items() if size != "auto"})


def _fsdp_dtypes(given: stock_types.FSDPStrategy) -> dict[str, Any]:
    mixed = given.mixed_precision
    if mixed is None:
        return {}
    kept = ("param_dtype", "reduce_dtype")
    for name, default in vars(type(mixed)()).items():
        if name not in kept and (value := getattr(mixed, name)) != default:
            _warn_unused(given, f"mixed_precision.{name}", value, _NOT_IN_FULLY_SHARD)
    return {name: getattr(mixed, name) for name in kept}
