"""``rankwise.Trainer``."""

from dataclasses import fields
from typing import Any

import lightning.pytorch as pl

from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.registration import registered
from rankwise.options import Options


class Trainer(pl.Trainer):
    """Lightning's Trainer, resolved by rankwise."""

    def __init__(self, **flags: Any) -> None:
        options = {option.name: flags.pop(option.name) for option in fields(Options) if option.name in flags}
        if "use_distributed_sampler" in options:
            flags["use_distributed_sampler"] = options.pop("use_distributed_sampler")
        with registered(Namespace("lightning.pytorch"), options):
            super().__init__(**flags)
