"""The checks around an optimizer step: what has changed since set-up, and whether the ranks still agree."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError
from rankwise.strategies.engine import Engine
from rankwise.strategies.gradients import parameters_of
from rankwise.strategies.replica_check import ReplicaCheck
from rankwise.strategies.stepper import Stepper


class CheckedStepper(Stepper):
    """Make it once the engine has prepared the model. An ordinary step communicates nothing for it."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._check = ReplicaCheck(engine.replica_group)
        self._step: int | None = None
        self._compared_at: int | None = None
        self._is_due = True
        self._is_updating = False
        self._thread = threading.get_ident()
        self._optimized = {each: parameters_of(each) for each in engine.optimizers}
        self._known: set[Tensor] = set(engine.module.parameters()).union(*self._optimized.values())

    def update(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None, before_step: Callable[[], None], **kwargs: Any
    ) -> Any:
        engine = self._engine
        if engine.shown_whole:
            raise ConfigurationError(
                "An optimizer step was taken inside whole_weights(), whose copies of the weights would not follow it. "
                "Leave that block first."
            )
        self.adopt_changes([optimizer])
        step = self._steps_so_far()
        was_updating, self._is_updating = self._is_updating, True
        try:
            loss = super().update(optimizer, closure, before_step, **kwargs)
        finally:
            self._is_updating = was_updating
        self._step = step + 1
        if self._is_due:
            self._is_due = False
            self.compare_replicas()
        engine.timer.end_step()
        return loss

    def note_optimizer_step(self, *_: object) -> None:
        """A loop that calls ``optimizer.step()`` itself has ended the step too, and is checked after the epoch."""
        micro_batch = self._engine.feed.micro_batch
        if not self._is_updating and micro_batch is not None and micro_batch.index + 1 < micro_batch.count:
            raise ConfigurationError(
                f"optimizer.step() was called after {micro_batch.index + 1} of the {micro_batch.count} batches that "
                "global_batch_size puts into this step. Call strategy.step(optimizer), which waits for the last."
            )
        if self._is_updating or not self._weights.has_open_step:
            return
        self._step = self._steps_so_far() + 1
        self._engine.timer.end_step()
        if micro_batch is None:  # else global_batch_size says where a step ends
            self._weights.end_step()

    def adopt_changes(self, optimizers: Iterable[Optimizer]) -> None:
        """Take in new optimizers and new parameters. Call it before a backward pass reaches those."""
        for optimizer in list(optimizers):
            if optimizer not in self._optimized:
                self._adopt_optimizer(optimizer)
            self.adopt_parameters(optimizer)

    def _steps_so_far(self) -> int:
        if self._step is not None:
            return self._step
        return 0 if self._engine.loop is None else self._engine.loop.global_step

    def _adopt_optimizer(self, optimizer: Optimizer) -> None:
        engine = self._engine
        if engine.needs.partitions_state and not engine.needs.several_optimizers:
            raise ConfigurationError(
                f"The optimizer was replaced by a new {type(optimizer).__name__} during training, but "
                f"strategy={engine.plan.strategy!r} is built around the first. Change its param_groups in place, call "
                "fit again with the new optimizer, or use strategy='ddp' or 'fsdp'."
            )
        engine._check_optimizer(optimizer)
        if engine.loop is not None and optimizer in engine.loop.optimizers:  # in place: engines hold these lists
            engine.optimizers[:] = engine.state.optimizers[:] = list(engine.loop.optimizers)
        self._optimized = {each: self._optimized.get(each, []) for each in (*engine.optimizers, optimizer)}
        self._is_due = True

    def adopt_parameters(self, optimizer: Optimizer) -> None:
        """Collective if ``optimizer`` has gained tensors that did not exist at set-up: hand them to the engine."""
        present, earlier = parameters_of(optimizer), self._optimized.get(optimizer, [])
        if len(present) == len(earlier) and all(left is right for left, right in zip(present, earlier, strict=True)):
            return
        self._optimized[optimizer] = present
        if new := [each for each in present if each not in self._known]:
            with operation("model set-up"):
                self._engine.adopt_parameters(new)
            self._known = self._known.intersection(self._engine.module.parameters()).union(*self._optimized.values())
            self._is_due = True
            if any(each.grad is not None for each in new):
                self.note_gradient(new[0])

    def after_shared_backward(self) -> None:
        """Collective: a backward pass that was not synchronised may have reached this model among others."""
        engine = self._engine
        self._finished.clear()
        if engine.syncing:
            with operation("gradient reduction"):
                engine.reduce_gradients([each for own in engine.optimizers for each in parameters_of(own)])
        self._synced = engine.syncing

    def compare_replicas(self) -> None:
        """Collective: raise if the ranks' weights or optimizer settings differ."""
        engine = self._engine
        self._compared_at = self._step
        engine.shared_buffers.look_again()
        if engine.plan.options.check_replicas and engine.workload.training and engine.replica_group.size > 1:
            self._check.compare(engine.state, engine.optimizers, self._steps_so_far(), weights=engine.replicas_agree)

    def before_checkpoint(self) -> None:
        """So that replicas which have drifted never replace a good checkpoint. A save after a failure goes ahead."""
        if sys.exc_info()[1] is None and self._engine.collective.is_open and not self._engine.shown_whole:
            self.compare_replicas()

    def after_epoch(self) -> None:
        """One rank alone may read a loader without training on it, and a thread may read ahead."""
        if self._step != self._compared_at and threading.get_ident() == self._thread:
            self.compare_replicas()
