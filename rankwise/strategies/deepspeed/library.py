"""Importing DeepSpeed, and fitting its process-wide state to a job that rankwise started."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist

from rankwise.errors import ConfigurationError
from rankwise.strategies.deepspeed.compat import BORROWED, FROM_TORCH
from rankwise.strategies.deepspeed.config_file import Config
from rankwise.strategies.deepspeed.config_keys import check_modelled_blocks
from rankwise.strategies.deepspeed.settings import Settings


def load(accelerator: str) -> ModuleType:
    """The ``deepspeed`` module, which settles on one kind of device when it is first imported."""
    with _environment({"DS_ACCELERATOR": accelerator}):
        import deepspeed

    BORROWED.require()
    FROM_TORCH.require()
    found = deepspeed.get_accelerator().device_name()
    if found != accelerator:
        raise ConfigurationError(
            f"accelerator={accelerator!r}, but DeepSpeed was imported earlier and chose {found!r} for this process. "
            f"Set DS_ACCELERATOR={accelerator} before Python starts."
        )
    return deepspeed  # type: ignore[no-any-return]


def validate(settings: Settings, config: Config, accelerator: str) -> None:
    """Run DeepSpeed's own parser, and say what it found in the user's terms."""
    deepspeed, source = load(accelerator), settings.source
    check_modelled_blocks(settings)
    try:
        deepspeed.runtime.config.DeepSpeedConfig(config)
    except Exception as error:
        if not hasattr(error, "errors"):  # not pydantic's
            raise ConfigurationError(f"{source} is refused by DeepSpeed: {error}. Correct it.") from None
        problem = error.errors()[0]
        key = ".".join(str(part) for part in problem["loc"])
        where = f"{key}={problem['input']!r}" if key else "a value that DeepSpeed refuses"
        raise ConfigurationError(f"{source} has {where}: {problem['msg']}. Correct it.") from None


@contextmanager
def joined(device: torch.device, logging_level: int = logging.WARNING) -> Iterator[ModuleType]:
    """The ``deepspeed`` module, set to use this rank's device and torch's default process group."""
    deepspeed = load(device.type)
    deepspeed.utils.logging.logger.setLevel(logging_level)
    deepspeed.utils.logging.logger.addFilter(_is_not_about_our_proxy)
    # DeepSpeed's own calls, about which a user can do nothing.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor`", FutureWarning)
    # Otherwise the first distributed call compiles this for minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
    if device.type == "cuda":
        # Over gloo it would copy GPU arguments to the CPU and back, the input last, which undoes stage 3's in-place
        # reduction. gloo takes GPU tensors in every collective that ZeRO uses.
        import_module("deepspeed.comm.torch")._needs_cpu_staging = lambda *_: False  # type: ignore[attr-defined]
    # Its own copy of the group would have the default timeout, and would outlive a job of one rank.
    deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD
    # DeepSpeed takes LOCAL_RANK for the device's index, which is wrong with devices=[2, 3] or one GPU a task.
    index = str(device.index or 0) if device.type == "cuda" else os.environ.get("LOCAL_RANK", "0")
    # Stage 3 reads it here during training too, when the real variable must be the user's again.
    deepspeed.runtime.zero.utils.os = SimpleNamespace(environ={"LOCAL_RANK": index})
    variables = {"LOCAL_RANK": index, "OMPI_COMM_WORLD_LOCAL_RANK": None, "WORLD_SIZE": str(dist.get_world_size())}
    with _environment(variables):
        yield deepspeed


def _is_not_about_our_proxy(record: logging.LogRecord) -> bool:
    return "ZeRO with an untested optimizer" not in str(record.msg)


@contextmanager
def _environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in variables}
    apply(variables)
    try:
        yield
    finally:
        apply(before)
