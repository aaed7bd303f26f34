"""What ``training_step`` returns, on its way to backward."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from rankwise.errors import ConfigurationError
from rankwise.lightning.internals.engine_view import EngineView
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import Trainer
from rankwise.strategies.graph import may_reach_parameters
from rankwise.strategies.outputs import OutputRecorder


class ReturnedLoss:
    """Lightning passes only the loss on to backward, and refuses a None on several ranks. This keeps the rest."""

    def __init__(self, engine: EngineView) -> None:
        self._engine = engine
        self._recorder = OutputRecorder()
        self.mean_over: object = None
        self.is_rebuilt = False
        """The loss's graph was put together from the model's outputs."""
        self._is_skipped = False

    @property
    def _needs_graph(self) -> bool:
        engine = self._engine
        is_automatic = engine.workload.training and not engine.workload.manual
        return is_automatic and engine.context.world_size > 1 and engine.backward_communicates

    def watching(self) -> AbstractContextManager[None]:
        """Around the time in which the engine holds the model."""
        return self._recorder.watching(self._engine.module) if self._needs_graph else nullcontext()

    def run(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the training step through the engine, and return its outputs as Lightning needs them."""
        engine, outputs = self._engine, None

        def step_with_graph(*args: Any, **kwargs: Any) -> Any:
            nonlocal outputs
            with self._recorder.recording():
                outputs = self._noted(step(*args, **kwargs))
                loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
                if not isinstance(loss, Tensor) or may_reach_parameters(loss, engine.backward_leaves):
                    return outputs
                counts_nothing = not isinstance(self.mean_over, Tensor) and self.mean_over == 0
                if not (counts_nothing or loss.requires_grad) or (zero := self._recorder.zero_loss()) is None:
                    return None  # or the engine would give it a graph, and take it for an ordinary loss
            self.is_rebuilt = True
            return {**outputs, "loss": loss + zero} if isinstance(outputs, Mapping) else loss + zero

        if not self._needs_graph:
            return self._noted(engine.forward(step, *args, **kwargs))
        wrapped = engine.forward(step_with_graph, *args, **kwargs)
        return outputs if wrapped is None else wrapped

    def _noted(self, outputs: Any) -> Any:
        engine = self._engine
        self.mean_over = outputs.get("mean_over") if isinstance(outputs, Mapping) else None
        if engine.workload.manual:
            if self.mean_over is not None:
                raise ConfigurationError(
                    "training_step returned mean_over, but under manual optimization backward has run by then. "
                    "Pass it as self.manual_backward(loss, mean_over=n) instead."
                )
            return outputs
        self._is_skipped = outputs is None or (self.mean_over is not None and outputs.get("loss", 0) is None)
        if not self._is_skipped:
            return outputs
        self.mean_over = 0  # a stand-in takes this rank through backward and its hooks, where the others wait for it
        return None if engine.context.world_size == 1 else torch.zeros((), device=engine.context.device)

    def around_batch(self, stock: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
        try:
            outputs = stock(*args)
            return {} if self._is_skipped else outputs
        finally:
            self.mean_over, self.is_rebuilt, self._is_skipped = None, False, False


def install(trainer: Trainer, returned: ReturnedLoss, patches: Patches) -> None:
    patches.around(trainer.fit_loop.epoch_loop.automatic_optimization, "run", returned.around_batch)
