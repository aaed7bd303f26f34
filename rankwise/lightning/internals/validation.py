"""Giving up a validation inside a fit, so that a preempted job can save before its grace period is over.

The resumed run validates again from the first batch. So the checkpoint must be the one from before the validation,
and a validation that has left a trace in it runs to its end instead. Its end hooks are no way to undo such traces:
they would take a part of the data for all of it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rankwise.containers import leaves_in
from rankwise.health.control import PREEMPTED
from rankwise.lightning.internals.patches import Patches
from rankwise.rank_zero import rank_zero_info

if TYPE_CHECKING:
    from rankwise.lightning.bridge import Bridge

_HOOKS_BEFORE_THE_END = tuple(
    f"on_validation_{moment}" for moment in ("start", "epoch_start", "batch_start", "batch_end")
)


class ValidationGivenUp(Exception):
    """Raised on every rank after the same batch. The Trainer is as it was before the validation."""


class Validation:
    def __init__(self, trainer: Any, bridge: Bridge, patches: Patches, may_leave: Callable[[], bool]) -> None:
        self._trainer = trainer
        self._bridge = bridge
        self._core = bridge.core
        self._loop = trainer.fit_loop.epoch_loop.val_loop
        self._may_leave = may_leave
        self._checksums: list[Any] | None = None
        """Of the module before the present validation. None if that one will not be given up."""
        patches.around(self._loop, "run", self._run)
        patches.around(self._loop, "_evaluation_step", self._step)

    def _run(self, stock: Callable[[], Any]) -> Any:
        if self._trainer.sanity_checking or not self._may_leave():
            return stock()
        progress = self._loop.batch_progress.state_dict()
        self._checksums = self._take_checksums()
        try:
            return stock()
        except ValidationGivenUp:
            self._loop.batch_progress.load_state_dict(progress)
            self._loop._on_evaluation_model_train()
            self._trainer.training = True
            raise
        finally:
            self._checksums = None

    def _step(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        if self._checksums is None or not self._core.control.exchange() & PREEMPTED:
            return
        self._swap_averaged_weights()
        if not (traces := [trace for trace in self._core.gather_objects(self._trace()) if trace]):
            raise ValidationGivenUp
        self._swap_averaged_weights()
        self._checksums = None
        rank_zero_info("The validation runs to its end before the save, because %s.", traces[0])

    def _swap_averaged_weights(self) -> None:
        averaging = getattr(self._bridge.namespace.module("callbacks"), "WeightAveraging", ())  # new in Lightning 2.6
        for callback in self._trainer.callbacks:
            if isinstance(callback, averaging) and callback._average_model is not None:
                callback._swap_models(self._bridge.lightning_module)

    def _trace(self) -> str | None:
        """Collective: what a checkpoint would hold of this validation."""
        assert self._checksums is not None
        if _as_numbers(self._take_checksums()) != _as_numbers(self._checksums):
            return "the module's state_dict has changed since it began"
        for callback in self._trainer.callbacks:
            if self._has_own(callback, "state_dict", "on_save_checkpoint") and self._has_own(
                callback, *_HOOKS_BEFORE_THE_END
            ):
                return f"{type(callback).__name__} follows it and saves state in checkpoints"
        return None

    def _has_own(self, callback: Any, *hooks: str) -> bool:
        return not all(self._bridge.namespace.defines(getattr(callback, hook)) for hook in hooks)

    @torch.no_grad()
    def _take_checksums(self) -> list[Any]:
        """Collective. They stay on the device, which need not be waited for unless a signal comes."""
        state = self._core.state
        leaves = leaves_in(state.entries(), lambda leaf: isinstance(leaf, Tensor | int | float | str))
        parameters = {id(parameter) for parameter in state.module.parameters()}
        return [
            _checksum(state.read_weight(leaf) if id(leaf) in parameters else leaf)
            for leaf in leaves
            if not torch.nn.parameter.is_lazy(leaf)
        ]


def _checksum(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    is_quantised = leaf.is_quantized or (leaf.itemsize == 1 and leaf.dtype is not torch.bool)
    if type(leaf) is not Tensor or leaf.layout is not torch.strided or leaf.is_meta or leaf.is_nested or is_quantised:
        return None  # not all of these can be summed, and nothing averages them
    return leaf.sum(dtype=torch.float32 if leaf.dtype in (torch.float16, torch.bfloat16) else None)


def _as_numbers(checksums: list[Any]) -> list[str]:
    """As text, in which NaN equals itself."""
    return [repr(each.item() if isinstance(each, Tensor) else each) for each in checksums]
