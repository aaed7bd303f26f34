"""A requeued or restarted fit goes on from its own newest checkpoint, and no other job does."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from rankwise.checkpoints import lineage
from rankwise.checkpoints.failures import reported
from rankwise.checkpoints.files import PathLike
from rankwise.checkpoints.index import CheckpointIndex, preemption_path
from rankwise.checkpoints.restarts import Survey
from rankwise.checkpoints.saves import Saves
from rankwise.context import RankContext
from rankwise.lightning.internals.checkpoints.saving import Files
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.preemption import hyperparameters
from rankwise.lightning.internals.stock_types import Trainer
from rankwise.rank_zero import rank_zero_info, rank_zero_warn


class Restarts:
    def __init__(self, trainer: Trainer, context: RankContext, saves: Saves, files: Files, patches: Patches) -> None:
        self._trainer = trainer
        self._context, self._saves, self._files = context, saves, files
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
        """Collective."""
        unlisted = preemption_path(self._trainer.default_root_dir, secrets.token_hex(4))
        return self._world.broadcast(unlisted if self._index is None else self._index.preemption_path)

    def note_end(self) -> None:
        if self._index is not None and self._trainer.should_stop:
            self._index.note_stop(self._trainer.global_step)

    def _without_stray_hpc_checkpoints(
        self, stock: Callable[..., object], state_fn: object, ckpt_path: PathLike | None, *args: Any, **kwargs: Any
    ) -> object:
        """Under SLURM, Lightning resumes from any ``hpc_ckpt_N.ckpt`` in the folder, whichever job left it."""
        with Patches() as patches:
            if ckpt_path is None:
                patches.set(self._connector, "_CheckpointConnector__max_ckpt_version_in_folder", lambda *_: None)
            return stock(state_fn, ckpt_path, *args, **kwargs)

    def _resume(
        self, stock: Callable[..., None], checkpoint_path: PathLike | None = None, *args: Any, **kwargs: Any
    ) -> None:
        is_start, self._has_looked = not self._has_looked, True  # the Tuner's callbacks load again later
        if is_start:
            survey, stopped_at = self._open_index(args[0] if args else kwargs.get("weights_only"))
            if found := survey.load_newest(self._context, lambda path: stock(path, *args, **kwargs)):
                path, checkpoint = found[0], self._connector._loaded_checkpoint
                instead = f", in place of ckpt_path={checkpoint_path}" if checkpoint_path else ""
                rank_zero_info("This job was restarted, and resumes from its own checkpoint %s%s.", path, instead)
                self._warn_of_other_hyperparameters(checkpoint, path)
                self._trainer.should_stop = stopped_at is not None and checkpoint["global_step"] == stopped_at
                return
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

    def _open_index(self, weights_only: bool | None) -> tuple[Survey, int | None]:
        """Collective: what the earlier attempts of this fit have left, and the step at which it stopped itself."""
        found: tuple[Survey, int | None] = (Survey(), None)
        root = self._trainer.default_root_dir
        with reported("find", root, self._world):
            if self._world.rank == 0:
                self._index = CheckpointIndex(root, self._layout, type(self._trainer.lightning_module).__qualname__)
                peek = partial(self._files.peek, weights_only=weights_only)
                found = Survey.of(self._index.earlier_paths, self._context, peek), self._index.entries.stopped_at
        return self._world.broadcast(found)

    def _save(self, stock: Callable[..., None], filepath: PathLike, *args: Any, **kwargs: Any) -> None:
        weights_only = args[0] if args else kwargs.get("weights_only")
        note = None if self._index is None or weights_only else self._index.note_checkpoint
        with self._saves.noting_paths(note):
            stock(filepath, *args, **kwargs)
