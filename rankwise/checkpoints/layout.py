"""The keys of a checkpoint: Lightning's, and one of our own."""

from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from rankwise.checkpoints.failures import DamagedCheckpointError
from rankwise.errors import CheckpointError

FORMAT_VERSION = 2
"""Version 2 added checksums and the entry ``writer``. Whatever reads those does without them in version 1."""

OURS = "rankwise"
WEIGHTS = "state_dict"
OPTIMIZERS = "optimizer_states"
SCHEDULERS = "lr_schedulers"
LOSS_SCALE = "MixedPrecision"
LIGHTNING_VERSION = "pytorch-lightning_version"


def check(checkpoint: object, required: str | None) -> None:
    """Refuse what is no checkpoint with the key ``required``, or one from a later release."""
    if not isinstance(checkpoint, Mapping):
        raise CheckpointError(f"it holds a {type(checkpoint).__name__}, not a checkpoint. Pass a .ckpt file.")
    if OURS in checkpoint:
        ours = checkpoint[OURS]
        check_version(ours.get("version", FORMAT_VERSION) if isinstance(ours, Mapping) else ours)
    if required is not None and required not in checkpoint:
        keys = ", ".join(repr(key) for key in list(checkpoint)[:4]) or "none"
        raise CheckpointError(
            f"it is not a Lightning or rankwise checkpoint: it has no {required!r} (its first keys: {keys}). "
            "Load bare weights with model.load_state_dict(torch.load(path))."
        )


def check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise DamagedCheckpointError(
            f"its rankwise format version is {version!r}, which no release writes. It is damaged."
        )
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"it has rankwise format version {version}, and this release reads up to version {FORMAT_VERSION}. "
            "Run: pip install --upgrade rankwise"
        )


def entry(checkpoint: object, name: str) -> dict[str, Any]:
    """One of our own entries. Empty in a checkpoint that does not have it."""
    ours = checkpoint.get(OURS) if isinstance(checkpoint, Mapping) else None
    return dict(ours.get(name) or {}) if isinstance(ours, Mapping) else {}


def time_saved(checkpoint: object) -> float:
    """It rises from save to save of a run, whatever the nodes' clocks say. Zero if the checkpoint does not tell."""
    return float(entry(checkpoint, "writer").get("time", 0.0))


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds")
