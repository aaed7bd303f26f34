"""Trainer flags that tests share."""

SILENT = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
QUIET = SILENT | {"enable_checkpointing": False}
