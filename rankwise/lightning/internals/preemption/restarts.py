"""A requeued or restarted fit goes on from its own newest checkpoint, and no other job does."""

import os
import secrets
from collections.abc import Callable
from typing import Any

from rankwise.checkpoints import lineage
from rankwise.checkpoints.index import CheckpointIndex
from rankwise.context import RankContext
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.preemption import hyperparameters
from rankwise.lightning.internals.stock_types import Trainer
from rankwise.rank_zero import rank_zero_info, rank_zero_warn


class Restarts:
    def __init__(self, trainer: Trainer, context: RankContext, patches: Patches) -> None:
        self._trainer = trainer
        self._world = context.world
        self._layout = context.layout
        self._index: CheckpointIndex | None = None
        self._has_looked = False
        self._connector = trainer._checkpoint_connector
        patches.around(self._connector, "_parse_ckpt_path", self._without_stray_hpc_checkpoints)
        if trainer.state.fn == "fit" and lineage.can_restart(self._layout) and not trainer.fast_dev_run:
            patches.around(self._connector, "resume_start", self._resume)
            patches.around(trainer, "save_checkpoint", self._save)

    def preemption_path(self) -> str:
        """Collective. One file a run, which each later preemption replaces."""
        token = secrets.token_hex(4) if self._index is None else self._index.entries.token
        return self._world.broadcast(os.path.join(self._trainer.default_root_dir, f"preempted-{token}.ckpt"))

    def note_end(self) -> None:
        if self._index is not None and self._trainer.should_stop:
            self._index.note_stop(self._trainer.global_step)

    def _without_stray_hpc_checkpoints(
        self, stock: Callable[..., Any], state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Under SLURM, Lightning resumes from any ``hpc_ckpt_N.ckpt`` in the folder, whichever job left it."""
        with Patches() as patches:
            if ckpt_path is None:
                patches.set(self._connector, "_CheckpointConnector__max_ckpt_version_in_folder", lambda *_: None)
            return stock(state_fn, ckpt_path, *args, **kwargs)

    def _resume(self, stock: Callable[..., None], checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        is_start, self._has_looked = not self._has_looked, True  # the Tuner's callbacks load again later
        if is_start:
            candidates, stopped_at = self._world.broadcast(self._open_index())
            for path in candidates:
                stock(path, *args, **kwargs)
                checkpoint = self._connector._loaded_checkpoint
                if self._world.broadcast(lineage.descends(self._layout, checkpoint.get("rankwise", {}).get("origin"))):
                    instead = f", in place of ckpt_path={checkpoint_path}" if checkpoint_path else ""
                    rank_zero_info("This job was restarted, and resumes from its own checkpoint %s%s.", path, instead)
                    self._warn_of_other_hyperparameters(checkpoint, path)
                    self._trainer.should_stop = stopped_at is not None and checkpoint["global_step"] == stopped_at
                    return
                self._connector._loaded_checkpoint = checkpoint = {}
                rank_zero_warn(f"This job saved {path}, but another has replaced it since. It is not resumed from.")
            if self._layout.requeues or self._layout.attempt:
                rank_zero_info(
                    "This job was restarted, but %s lists no checkpoint of this fit for this command line. "
                    "It starts as it did the first time.",
                    self._trainer.default_root_dir,
                )
        stock(checkpoint_path, *args, **kwargs)

    def _warn_of_other_hyperparameters(self, checkpoint: dict[str, Any], path: str) -> None:
        """Not an error: a dated folder or the number of ranks may differ, and the job must not lose its progress."""
        module = self._trainer.lightning_module
        if changes := hyperparameters.changes(checkpoint.get(module.CHECKPOINT_HYPER_PARAMS_KEY), module.hparams):
            rank_zero_warn(
                f"{path} was saved with other hyperparameters ({'; '.join(changes)}), and this fit goes on from its "
                "weights and optimizer. If this is another trial of a search, seed the search, or give each set of "
                "hyperparameters a default_root_dir of its own."
            )

    def _open_index(self) -> tuple[list[str], int | None]:
        if self._world.rank != 0:
            return [], None
        model = type(self._trainer.lightning_module).__qualname__
        self._index = CheckpointIndex(self._trainer.default_root_dir, self._layout, model)
        return self._index.existing(), self._index.entries.stopped_at

    def _save(self, stock: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        stock(filepath, *args, **kwargs)
        weights_only = args[0] if args else kwargs.get("weights_only")
        if self._index is not None and not weights_only:
            self._index.note_checkpoint(filepath)
