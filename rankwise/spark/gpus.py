"""Which of an executor's GPUs an address from Spark means."""

import os
from pathlib import Path

VARIABLE = "CUDA_VISIBLE_DEVICES"


def executors_gpus() -> list[str] | None:
    """The executor's own ``CUDA_VISIBLE_DEVICES``. Spark reuses its workers, and TorchDistributor changes theirs."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return next((entry.partition("=")[2].split(",") for entry in entries if entry.startswith(f"{VARIABLE}=")), None)


def visible_name(address: str, visible: list[str] | None) -> str:
    """A discovery script may list GPUs by the machine's numbers, as Spark's own does, or count the visible ones."""
    if visible and address not in visible and address.isdecimal() and int(address) < len(visible):
        return visible[int(address)]
    return address
