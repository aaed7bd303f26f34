"""The hooks between backward and the step. They see whole gradients, though a rank may hold only a part."""

from contextlib import AbstractContextManager, nullcontext
from typing import cast

from torch.optim import Optimizer

from rankwise.lightning.internals.engine_view import EngineView
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.stock_types import LightningModule, Trainer


class GradientHooks:
    def __init__(self, namespace: Namespace, engine: EngineView) -> None:
        self._namespace = namespace
        self._engine = engine

    def call(self, module: LightningModule, hook: str, *args: object) -> None:
        call = self._namespace.module("trainer.call")
        call._call_callback_hooks(module.trainer, hook, *args)
        call._call_lightning_module_hook(module.trainer, hook, *args)

    def after_backward(self, module: LightningModule) -> None:
        state = self._engine.state
        if state.gathers_gradients_on_read and self._is_overridden(module, "on_after_backward"):
            for parameter in state.module.parameters():  # so that the hook may read gradients on one rank alone
                state.read_gradient(parameter)
        self.call(module, "on_after_backward")

    def before_step(self, module: LightningModule, optimizer: Optimizer) -> None:
        with self._shown_to(module, "on_before_optimizer_step", optimizer):
            self.call(module, "on_before_optimizer_step", optimizer)
        if not module.automatic_optimization:
            return
        trainer, hook = module.trainer, "configure_gradient_clipping"
        # Where the weights are sharded too, whole gradients may not fit, and torch's own clipping copes without them.
        with nullcontext() if self._engine.needs.forward_communicates else self._shown_to(module, hook, optimizer):
            self._namespace.module("trainer.call")._call_lightning_module_hook(
                trainer,
                hook,
                optimizer,
                gradient_clip_val=trainer.gradient_clip_val,
                gradient_clip_algorithm=trainer.gradient_clip_algorithm,
            )

    def _is_overridden(self, module: LightningModule, hook: str) -> bool:
        is_overridden = self._namespace.module("utilities.model_helpers").is_overridden
        owners = (module, *cast(Trainer, module.trainer).callbacks)
        return any(hasattr(owner, hook) and is_overridden(hook, owner) for owner in owners)

    def _shown_to(self, module: LightningModule, hook: str, optimizer: Optimizer) -> AbstractContextManager[None]:
        """Inside, each ``parameter.grad`` is what one process would see, and changes to it reach the step."""
        is_needed = self._engine.needs.partitions_state and self._is_overridden(module, hook)
        return self._engine.stepper.whole_gradients(optimizer) if is_needed else nullcontext()
