"""The fixed order of a step, in which both loops call an engine's methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from rankwise.data.counts import Count
from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError
from rankwise.strategies import fusion
from rankwise.strategies.engine import Engine
from rankwise.strategies.gradients import Gradients, parameters_of
from rankwise.strategies.graph import gradients_zeroed, may_reach_parameters, no_graph_error
from rankwise.strategies.loss_weights import AnyRank, LossWeights, Weighing


class Stepper:
    """Knows how far the gradients of the attached model have come, so that each stage runs once a step."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._weights = LossWeights(engine)
        self._loss_weight: Count = 1.0
        self._rates: list[float] = []
        self._synced = False
        self._has_met = False
        """The latest backward pass of this step was a synchronising one."""
        self._finished: set[Optimizer] = set()
        self._shown_whole: dict[Optimizer, list[Tensor]] = {}

    def backward(
        self,
        loss: Tensor | None,
        differentiate: Callable[[Tensor], None],
        *,
        mean_over: object = None,
        divided_by: int = 1,
        is_rebuilt: bool = False,
        any_rank: AnyRank | None = None,
    ) -> None:
        """A ``loss`` of None skips this rank's batch.

        ``divided_by`` is what the loop has divided the loss by. ``is_rebuilt`` says that its graph is a guess.
        """
        self._finished.clear()
        any_rank = any_rank or self._any_rank
        weighing = self._weights.weigh(loss, mean_over, divided_by, is_rebuilt=is_rebuilt, any_rank=any_rank)
        self._loss_weight = weighing.weight
        self._run(loss, differentiate, weighing)

    def _any_rank(self, raised: bool) -> bool:
        return self._engine.context.control.before_backward(raised)

    def _run(self, loss: Tensor | None, differentiate: Callable[[Tensor], None], weighing: Weighing) -> None:
        engine = self._engine
        with operation("gradient reduction"):
            (self._run_apart if weighing.without_graph else self._run_weighted)(loss, differentiate, weighing)
        self._synced = self._has_met = engine.syncing
        if engine.syncing:
            self._weights.make_exact()

    def _run_weighted(self, loss: Tensor | None, differentiate: Callable[[Tensor], None], weighing: Weighing) -> None:
        assert loss is not None
        engine, zero = self._engine, weighing.counts_nothing
        with nullcontext() if zero is False else gradients_zeroed(loss, engine.backward_leaves(), zero):
            engine.run_backward(_weighted(loss, weighing.weight), differentiate)

    def _run_apart(self, loss: Tensor | None, differentiate: Callable[[Tensor], None], weighing: Weighing) -> None:
        """Some ranks have nothing to differentiate, so none may wait for them inside backward."""
        engine = self._engine
        if weighing.with_graph and engine.backward_communicates:
            raise no_graph_error(engine.plan, weighing.without_graph)
        if engine.rank in weighing.with_graph:
            with engine.accumulate():
                self._run_weighted(loss, differentiate, weighing)
        else:
            if loss is not None and weighing.counts_nothing is False and not may_reach_parameters(loss, list):
                differentiate(_weighted(loss, weighing.weight))  # for the user's own leaves and hooks
            if not engine.backward_communicates:
                with engine.accumulate():  # keeps what the engine does around a backward pass, such as loss scaling
                    engine.run_backward(torch.zeros((), device=engine.device, requires_grad=True), Tensor.backward)
        if engine.syncing:
            engine.reduce_gradients(list(dict.fromkeys([*engine.module.parameters(), *self._weights.trained()])))

    def note_gradient(self, parameter: Tensor) -> None:
        """What a ``loss.backward()`` adds after our last backward has yet to be averaged."""
        self._synced = False

    def pass_over(self, closure: Callable[[], Any] | None) -> Any:
        """In place of ``update``, while ``global_batch_size`` waits for more rows."""
        engine = self._engine
        if len(engine.optimizers) > 1 or isinstance(engine.optimizers[0], LBFGS):
            raise ConfigurationError(
                f"global_batch_size={engine.plan.options.global_batch_size} needs several batches a step here, which "
                "works with one optimizer, and not with LBFGS. Raise batch_size or the number of ranks."
            )
        self._check_rates()
        loss = None if closure is None else closure()
        self._weights.require_backward()
        return loss

    def _check_rates(self) -> None:
        """A scheduler that is stepped at each batch would run faster on fewer ranks."""
        engine = self._engine
        if (micro_batch := engine.feed.micro_batch) is None or not engine.workload.user_calls_backward:
            return
        rates = [group.get("lr") for optimizer in engine.optimizers for group in optimizer.param_groups]
        before, self._rates = self._rates, [rate for rate in rates if isinstance(rate, float)]
        if micro_batch.index and before != self._rates:
            raise ConfigurationError(
                f"The learning rate changed from {before} to {self._rates} between the {micro_batch.count} batches "
                "that global_batch_size puts into this step. Step the scheduler only `if not strategy.is_accumulating`."
            )

    def finish(self, optimizer: Optimizer) -> None:
        """Synchronise and unscale, so that what follows sees the gradients of one process."""
        if optimizer in self._finished:
            return
        engine, weights = self._engine, self._weights
        if engine.workload.user_calls_backward:
            weights.require_backward()
            self._check_rates()
            may_have_sat_out = not (self._synced or self._has_met)
            if may_have_sat_out and (weighing := weights.weigh_absence(self._any_rank)) is not None:
                self._run(None, Tensor.backward, weighing)
        if not self._synced:
            with operation("gradient reduction"):
                engine.reduce_gradients(parameters_of(optimizer))
        weights.make_exact()
        if weights.is_skipped():
            for parameter in weights.trained():
                parameter.grad = None  # zeros would still move the moments, and decay the weights
        engine.unscale_gradients(optimizer)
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
            if engine.plan.fused_optimizer and engine.gradients.are_on_parameters:
                fused.extend(fusion.fuse(optimizer))
            # LBFGS steers by the loss, so ranks that saw different ones would take different paths.
            if isinstance(optimizer, LBFGS) and loss is not None:
                own = _weighted(torch.as_tensor(loss).detach(), self._loss_weight)
                is_left_out = torch.as_tensor(self._loss_weight == 0, device=own.device)
                return engine.collective.reduce(own.masked_fill(is_left_out, 0))
            return loss

        with operation("optimizer step"):
            try:
                loss = engine.optimizer_step(optimizer, prepare_gradients, **kwargs)
            finally:
                fusion.unfuse(fused)
            engine.sync_buffers()
        self._finished.discard(optimizer)
        self._weights.end_step()
        engine.context.control.end_step()
        self._has_met = False
        if len(engine.optimizers) == 1:
            self._synced = False  # so that a loss.backward() which goes round us is still averaged
        return loss


def _weighted(loss: Tensor, weight: Count) -> Tensor:
    if isinstance(weight, Tensor):
        return loss * weight.to(loss.device, torch.promote_types(loss.dtype, torch.float32))
    return loss if weight == 1 else loss * weight
