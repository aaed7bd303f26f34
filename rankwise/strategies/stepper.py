"""The fixed order of a step, in which both loops call an engine's methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from rankwise.diagnostics.activity import operation
from rankwise.strategies import fusion
from rankwise.strategies.engine import Engine
from rankwise.strategies.gradients import Gradients, parameters_of


class Stepper:
    """Knows how far the gradients of the attached model have come, so that each stage runs once a step."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._synced = False
        self._finished: set[Optimizer] = set()
        self._shown_whole: dict[Optimizer, list[Tensor]] = {}

    def backward(self, loss: Tensor, differentiate: Callable[[Tensor], None]) -> None:
        self._finished.clear()
        with operation("gradient reduction"):
            self._engine.run_backward(loss, differentiate)
        self._synced = self._engine.syncing

    def note_gradient(self, parameter: Tensor) -> None:
        """What a ``loss.backward()`` adds after our last backward has yet to be averaged."""
        self._synced = False

    def finish(self, optimizer: Optimizer) -> None:
        """Synchronise and unscale, so that what follows sees the gradients of one process."""
        if optimizer in self._finished:
            return
        if not self._synced:
            with operation("gradient reduction"):
                self._engine.reduce_gradients(parameters_of(optimizer))
        self._engine.unscale_gradients(optimizer)
        self._finished.add(optimizer)

    def clip(self, optimizer: Optimizer, *, norm: float | None = None, value: float | None = None) -> None:
        if optimizer in self._shown_whole:
            Gradients().clip(self._shown_whole[optimizer], norm=norm, value=value)
            return
        self.finish(optimizer)
        with operation("gradient clipping"):
            if value is not None:
                self._engine.clip_gradients(optimizer, norm=None, value=value)
            if norm is not None:
                self._engine.clip_gradients(optimizer, norm=norm, value=None)

    @contextmanager
    def whole_gradients(self, optimizer: Optimizer) -> Iterator[None]:
        """Collective. Inside, each ``parameter.grad`` is what one process would see, and changes reach the step."""
        state, replaced = self._engine.state, []
        parameters = [parameter for group in state.groups(optimizer) for parameter in group["params"]]
        for parameter in dict.fromkeys(parameters):
            whole = state.read_gradient(parameter) if parameter.requires_grad else None
            if whole is not None and whole is not parameter.grad:
                replaced.append((parameter, parameter.grad))
                parameter.grad = whole.to(parameter.device, parameter.dtype)
        self._shown_whole = {optimizer: parameters}
        try:
            yield
        finally:
            self._shown_whole = {}
        for parameter, own in replaced:
            edited, parameter.grad = parameter.grad, own
            state.write_gradient(parameter, edited)

    def update(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None, before_step: Callable[[], None], **kwargs: Any
    ) -> Any:
        """One optimizer step: closure, sync, unscale, ``before_step`` (hooks and clipping), step."""
        engine = self._engine
        fused: list[dict[str, Any]] = []

        def prepare_gradients() -> Any:
            loss = None if closure is None else closure()
            self.finish(optimizer)
            before_step()
            if engine.plan.fused_optimizer:
                fused.extend(fusion.fuse(optimizer))
            # LBFGS steers by the loss, so ranks that saw different ones would take different paths.
            if isinstance(optimizer, LBFGS) and loss is not None:
                return engine.collective.reduce(loss * engine.feed.batch_share)
            return loss

        with operation("optimizer step"):
            try:
                loss = engine.optimizer_step(optimizer, prepare_gradients, **kwargs)
            finally:
                fusion.unfuse(fused)
            engine.sync_buffers()
        self._finished.discard(optimizer)
        if len(engine.optimizers) == 1:
            self._synced = False  # so that a loss.backward() which goes round us is still averaged
        return loss
