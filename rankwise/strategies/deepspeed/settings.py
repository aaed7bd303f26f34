"""One config from the constructor's arguments and the user's config."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rankwise.errors import ConfigurationError
from rankwise.strategies.deepspeed.config_file import Config, normalised, read_config

CONFIG_VARIABLE = "PL_DEEPSPEED_CONFIG_PATH"
AUTO = "auto"
ZERO = "zero_optimization"
OFFLOAD_OPTIMIZER = f"{ZERO}.offload_optimizer"
OFFLOAD_PARAMETERS = f"{ZERO}.offload_param"


def _in(section: str, *names: str) -> dict[str, tuple[str, ...]]:
    return {name: (f"{section}.{name}",) for name in names}


# Where each argument, named as in Lightning's DeepSpeedStrategy, goes in the config.
_PLACES = {
    **_in(ZERO, "stage", "sub_group_size", "contiguous_gradients", "overlap_comm", "allgather_partitions"),
    **_in(ZERO, "reduce_scatter", "allgather_bucket_size", "reduce_bucket_size"),
    **_in("fp16", "loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale"),
    **_in("activation_checkpointing", "partition_activations", "cpu_checkpointing"),
    **_in("activation_checkpointing", "contiguous_memory_optimization", "synchronize_checkpoint_boundary"),
    **_in("aio", "block_size", "queue_depth", "single_submit", "overlap_events", "thread_count"),
    "zero_allow_untested_optimizer": ("zero_allow_untested_optimizer",),
}
_OFFLOAD_PLACES = {
    "optimizer_buffer_count": (f"{OFFLOAD_OPTIMIZER}.buffer_count",),
    "params_buffer_count": (f"{OFFLOAD_PARAMETERS}.buffer_count",),
    "params_buffer_size": (f"{OFFLOAD_PARAMETERS}.buffer_size",),
    "max_in_cpu": (f"{OFFLOAD_PARAMETERS}.max_in_cpu",),
    "offload_optimizer_device": (f"{OFFLOAD_OPTIMIZER}.device",),
    "offload_params_device": (f"{OFFLOAD_PARAMETERS}.device",),
    "nvme_path": (f"{OFFLOAD_OPTIMIZER}.nvme_path", f"{OFFLOAD_PARAMETERS}.nvme_path"),
    "pin_memory": (f"{OFFLOAD_OPTIMIZER}.pin_memory", f"{OFFLOAD_PARAMETERS}.pin_memory"),
}
_SWITCHES = {"offload_optimizer": OFFLOAD_OPTIMIZER, "offload_parameters": OFFLOAD_PARAMETERS}
ARGUMENTS = frozenset({*_PLACES, *_OFFLOAD_PLACES, *_SWITCHES, "zero_optimization"})

_FLAGS = {
    *("contiguous_gradients", "overlap_comm", "allgather_partitions", "reduce_scatter", "pin_memory"),
    *("partition_activations", "cpu_checkpointing", "contiguous_memory_optimization", "single_submit"),
    *("synchronize_checkpoint_boundary", "overlap_events", "zero_allow_untested_optimizer", "zero_optimization"),
    *_SWITCHES,
}
_TEXTS = {"offload_optimizer_device", "offload_params_device", "nvme_path"}


@dataclass
class Settings:
    """A config, and how errors name it."""

    config: Config
    source: str
    is_users: bool
    """It came from a dict or a file, so it may hold anything."""

    @property
    def stage(self) -> int:
        return int(self.config[ZERO]["stage"])

    def get(self, path: str, default: object = None) -> Any:
        """The value at a dotted path. "auto" counts as absent."""
        value = lookup(self.config, path)
        return default if value is None or value == AUTO else value

    def offload_device(self, section: str) -> str | None:
        device = self.get(f"{section}.device", "none")
        return None if device == "none" else str(device)

    def contradiction(self, path: str, other: str) -> ConfigurationError:
        return ConfigurationError(
            f"{self.source} has {path}={self.get(path)!r}, but {other}. "
            f'Make them agree, or set {path} to "auto" in the config.'
        )

    def agree(self, path: str, value: object, other: str) -> None:
        if self.get(path, value) != value:
            raise self.contradiction(path, other)


def gather_settings(config: object, arguments: Mapping[str, Any], env: Mapping[str, str]) -> Settings:
    settings = _read(config, env)
    arguments = normalised({name: value for name, value in arguments.items() if value is not None}, "DeepSpeed(...)")
    for name, value in arguments.items():
        _check_type(name, value)
    _modernise(settings)

    def put(name: str, path: str, value: object) -> None:
        settings.agree(path, value, f"the strategy has {name}={arguments[name]!r}")
        assign(settings.config, path, value)

    if arguments.get("zero_optimization") is False:
        if arguments.get("stage"):
            raise ConfigurationError(f"zero_optimization=False contradicts stage={arguments['stage']}. Drop one.")
        put("zero_optimization", f"{ZERO}.stage", 0)
    for name in _PLACES.keys() & arguments.keys():
        put(name, _PLACES[name][0], arguments[name])
    for name, section in _SWITCHES.items():
        stated, device = settings.get(f"{section}.device"), settings.offload_device(section)
        if name in arguments and stated is not None and arguments[name] != (device is not None):
            raise settings.contradiction(f"{section}.device", f"the strategy has {name}={arguments[name]}")
    offloading = [
        section for name, section in _SWITCHES.items() if arguments.get(name) or settings.offload_device(section)
    ]
    for name in sorted(_OFFLOAD_PLACES.keys() & arguments.keys()):
        paths = [path for path in _OFFLOAD_PLACES[name] if path.rpartition(".")[0] in offloading]
        if not paths:
            raise ConfigurationError(
                f"{name}={arguments[name]!r} has no effect, because what it tunes is not offloaded. "
                "Pass offload_optimizer=True or offload_parameters=True as well, or drop it."
            )
        for path in paths:
            put(name, path, arguments[name])
    defaults: dict[str, Any] = {f"{ZERO}.stage": 2} | {f"{section}.device": "cpu" for section in offloading}
    for section in offloading:
        if settings.offload_device(section) == "nvme":
            defaults[f"{section}.nvme_path"] = "/local_nvme"
        if not settings.is_users:
            defaults[f"{section}.pin_memory"] = False
    for path, value in defaults.items():
        assign(settings.config, path, settings.get(path, value))
    return settings


def _read(config: object, env: Mapping[str, str]) -> Settings:
    if isinstance(config, Mapping):
        return Settings(normalised(config, "The DeepSpeed config"), "The DeepSpeed config", True)
    if isinstance(config, str | os.PathLike):
        source = f"The DeepSpeed config {os.fspath(config)[:300]!r}"
        return Settings(read_config(config, source), source, True)
    if config is not None:
        raise ConfigurationError(f"config={config!r} is neither a dict nor a path. Pass one of those.")
    if path := env.get(CONFIG_VARIABLE):
        source = f"The DeepSpeed config {CONFIG_VARIABLE}={path!r}"
        return Settings(read_config(path, source), source, True)
    return Settings({}, "The DeepSpeed strategy", False)


def _check_type(name: str, value: Any) -> None:
    if name in _FLAGS:
        fits, wanted = isinstance(value, bool), "True or False"
    elif name in _TEXTS:
        fits, wanted = isinstance(value, str), "a string"
    else:
        kinds = (int, float) if name == "loss_scale" else (int,)
        fits, wanted = type(value) in kinds and value >= 0, "a whole number, 0 or more"
    if not fits:
        raise ConfigurationError(f"DeepSpeed({name}={value!r}) is not usable. Pass {wanted}.")


def _modernise(settings: Settings) -> None:
    """Bring the older spellings that DeepSpeed still reads into today's, so that every check sees them."""
    config = settings.config
    if isinstance(config.get(ZERO), bool):
        config[ZERO] = {"stage": int(config[ZERO])}
    if "bfloat16" in config and "bf16" not in config:
        config["bf16"] = config.pop("bfloat16")
    sections = ("fp16", "bf16", "aio", "activation_checkpointing", "torch_autocast", "data_types")
    nested = ("optimizer", "optimizer.params", "scheduler", "scheduler.params")
    for path in (ZERO, OFFLOAD_OPTIMIZER, OFFLOAD_PARAMETERS, *sections, *nested):
        value = lookup(config, path)
        if value is not None and not isinstance(value, dict):
            raise ConfigurationError(f"{settings.source} has {path}={value!r}. That must be an object, in braces.")
    for old, section in (("cpu_offload", OFFLOAD_OPTIMIZER), ("cpu_offload_param", OFFLOAD_PARAMETERS)):
        if (config.get(ZERO) or {}).pop(old, None):
            assign(config, f"{section}.device", settings.get(f"{section}.device", "cpu"))


def lookup(config: Config, path: str) -> Any:
    value: Any = config
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def assign(config: Config, path: str, value: object) -> None:
    *sections, last = path.split(".")
    for key in sections:
        if config.get(key) is None:
            config[key] = {}
        config = config[key]
    config[last] = value
