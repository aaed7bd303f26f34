"""Flags that tests share."""

SILENT = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
QUIET = SILENT | {"enable_checkpointing": False}
ON_CPU = QUIET | {"accelerator": "cpu"}
# For ``connect`` and Fabric too. A rank that hangs fails its test well before pytest's own limit.
SPAWNED = {"accelerator": "cpu", "launcher": "spawn", "timeout": 60}
TWO_RANKS = SPAWNED | {"devices": 2}
