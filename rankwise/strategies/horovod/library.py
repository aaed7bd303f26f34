"""The installed Horovod, whose extension works with one version of torch only."""

import json
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from rankwise.errors import ConfigurationError
from rankwise.strategies.needs import Package

PACKAGE = Package(name="horovod", minimum="0.28.1", install="python -m rankwise.strategies.horovod.build")


def check_build() -> None:
    """Refuse a Horovod that was compiled for another torch, without loading it: that can crash the process."""
    spec = find_spec("horovod")
    if spec is None or spec.origin is None:
        return
    record = Path(spec.origin).with_name("metadata.json")
    built_for = json.loads(record.read_text()).get("pytorch") if record.exists() else None
    if built_for != torch.__version__:
        raise ConfigurationError(
            f"The installed Horovod was built {f'for torch {built_for}' if built_for else 'without torch'}, and this "
            f"is torch {torch.__version__}. Run: {PACKAGE.install}"
        )


def load() -> Any:
    """``horovod.torch``."""
    return import_module("horovod.torch")


def running_as() -> tuple[int, int] | None:
    """This process's Horovod rank and size, if ``hvd.init()`` has been called."""
    hvd = sys.modules.get("horovod.torch")
    return (hvd.rank(), hvd.size()) if hvd is not None and hvd.is_initialized() else None
