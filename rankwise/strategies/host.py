"""Taking models, showing their weights whole, and giving them back."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

from rankwise.accelerators import heap
from rankwise.checkpoints import pretrained
from rankwise.checkpoints.checksums import has_plain_values
from rankwise.checkpoints.state import PartitionedState, TrainingState
from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError
from rankwise.plan import Plan
from rankwise.strategies.batch_norm import synchronised_batch_norm
from rankwise.strategies.buffers import SharedBuffers
from rankwise.strategies.checked_stepper import CheckedStepper
from rankwise.strategies.edits import edits_shared
from rankwise.strategies.engine import Engine, MakeOptimizers
from rankwise.strategies.gradients import Gradients, highest_on_any_rank, parameters_of
from rankwise.strategies.models import HeldModel, Models
from rankwise.strategies.needs import Workload
from rankwise.strategies.replica_check import compare_structure
from rankwise.strategies.stepper import Stepper

_LARGE_MODEL = 25_000_000
"""From so many parameters on, the memory that a CPU rank has freed is worth the time that it takes to return it."""


class ModelHost(Engine):
    """The part of a strategy that holds models: one in a Trainer, and any number in a plain loop."""

    stepper: Stepper
    checks: CheckedStepper
    """The stepper of an attached model, for the checks that the loops ask for."""

    def _start_over(self, plan: Plan) -> None:
        super()._start_over(plan)
        self.models = Models(self)

    def attach(self, module: nn.Module, make_optimizers: MakeOptimizers, workload: Workload) -> None:
        """Take over a model that was built under ``building()``, in place of any others."""
        self.detach()
        self._add_model(module, make_optimizers, workload)

    def _add_model(self, module: nn.Module, make_optimizers: MakeOptimizers, workload: Workload) -> HeldModel:
        self.check_workload(workload)
        model = HeldModel(module, workload.training)
        with self.models.adding(model), ExitStack() as undo:
            self.module, self.workload, self.attached = module, workload, False
            self.optimizers, self.schedulers, self.gradients = [], [], Gradients()
            self.shared_buffers = SharedBuffers(module, self.replica_group, self.context.warn_once)
            if self.plan.sync_batchnorm and workload.training and self.world_size > 1:
                group = self.context.data_parallel if self.uses_mesh else self.collective
                undo.enter_context(synchronised_batch_norm(module, group))
            # Sharding frees one whole layer after another, and glibc would keep them all.
            sizes = (each.numel() for each in module.parameters() if not nn.parameter.is_lazy(each))
            with operation("model set-up"), heap.kept_small() if self._is_large_on_cpu(sizes) else nullcontext():
                if self.plan.options.check_replicas:
                    compare_structure(self.replica_group, module)
                self.prepare(module, lambda: self._checked(make_optimizers()))
            if self._shards_large_model_on_cpu:
                undo.enter_context(heap.kept_small())
            self.stepper = self.checks = CheckedStepper(self)
            self.attached = True
            for optimizer in self.optimizers if workload.user_calls_backward else ():
                self._notice_own_calls(optimizer, undo)
            self._on_detach = undo.pop_all()
        return model

    @property
    def _shards_large_model_on_cpu(self) -> bool:
        return self._is_large_on_cpu(self.state.shape(each).numel() for each in self.module.parameters())

    def _is_large_on_cpu(self, sizes: Iterable[int]) -> bool:
        return self.needs.forward_communicates and self.device.type == "cpu" and sum(sizes) >= _LARGE_MODEL

    def _notice_own_calls(self, optimizer: Optimizer, undo: ExitStack) -> None:
        """Of ``loss.backward()`` and ``optimizer.step()``."""
        for each in parameters_of(optimizer) if self.world_size > 1 else ():
            if each.requires_grad and each.is_leaf and not nn.parameter.is_lazy(each):
                undo.enter_context(each.register_post_accumulate_grad_hook(self.stepper.note_gradient))
        if "_optimizer_step_post_hooks" in vars(optimizer):  # wrappers may skip Optimizer.__init__
            undo.enter_context(optimizer.register_step_post_hook(self.checks.note_optimizer_step))

    def _add_optimizer(self, model: HeldModel, optimizer: Optimizer) -> None:
        """Collective: one that was built after set-up, under an engine that takes several."""
        with self.models.using(model):
            optimizers = self._checked([*self.optimizers, optimizer])
            self.checks.adopt_changes([optimizer])
            self.optimizers[:] = self.state.optimizers[:] = optimizers  # in place: engines hold these lists
            self._notice_own_calls(optimizer, self._on_detach)

    def _checked(self, optimizers: list[Optimizer]) -> list[Optimizer]:
        if len(optimizers) > 1 and not self.needs.several_optimizers:
            raise ConfigurationError(
                f"strategy={self.plan.strategy!r} drives one optimizer, and {len(optimizers)} were given. "
                "Use one with several parameter groups, or strategy='ddp'."
            )
        if self.precision.scale_loss and any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
            raise ConfigurationError(
                f"precision={self.plan.precision!r} scales the loss, which LBFGS cannot undo between its evaluations. "
                "Use precision='bf16-mixed' or '32-true'."
            )
        return optimizers

    def detach(self, *, failed: bool = False) -> None:
        """Give every model back to the user."""
        while self.models.held:
            try:
                self._release(self.models.held[0], failed=failed)
            except BaseException:
                self.detach(failed=True)
                raise

    def _release(self, model: HeldModel, *, failed: bool = False) -> None:
        holds_memory = self.needs.several_devices and self.device.type != "cpu"
        try:
            with self.models.using(model), self._on_detach:
                holds_memory |= not failed and self._shards_large_model_on_cpu
                try:
                    self.saves.finish(failed=failed)
                finally:
                    self.attached = False
                    with operation("model release"):
                        self.release(failed=failed)
                    self.wrapper, self.gradients = self.module, Gradients()
                    self.stepper = Stepper(self)
                    del self.checks, self.shared_buffers  # they hold the engine's parameters, and connections
        finally:
            self.models.remove(model)
            if holds_memory:
                gc.collect()  # the engines' objects hold that memory, and refer to each other
                heap.trim()

    def _release_dropped(self, *, keep: HeldModel | None = None) -> None:
        """Collective: release the models that the loop has let go of on every rank, as when it has started over."""
        if others := [model for model in self.models.held if model is not keep]:
            wanted = highest_on_any_rank(self.collective, (not model.is_dropped for model in others))
            for model, is_wanted in zip(others, wanted, strict=True):
                if not is_wanted:
                    self._release(model)

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.detach(failed=True)
            raise
        self.detach()

    @property
    def states(self) -> list[TrainingState]:
        """The state of each model, in the order of set-up. Once all are released, that of the last."""
        states = []
        for model in self.models.held:
            with self.models.using(model):
                states.append(self.state)
        return states or ([self.state] if hasattr(self, "state") else [])

    @contextmanager
    def whole_weights(self, module: nn.Module | None = None, *, on_cpu: bool = False) -> Iterator[None]:
        """Inside, the parameters of every model, or of ``module``, are ordinary whole tensors. Enter it on every rank.

        Edits last, and reach all ranks. What was read stays valid afterwards. With ``on_cpu``, an engine that
        partitions the weights gathers them in the host's memory, for a model that does not fit one device.
        """
        if not isinstance(module, nn.Module | None):
            raise ConfigurationError(
                f"whole_weights() got a {type(module).__name__}. Pass the model, a submodule of it, or nothing."
            )
        with ExitStack() as shown:
            for model in self.models.held:
                for part in [model.module] if module is None else _outermost(module, set(model.module.modules())):
                    shown.enter_context(self._showing(model, part, torch.device("cpu") if on_cpu else self.device))
            yield

    def save_pretrained(self, path: str | os.PathLike[str], module: nn.Module | None = None, **options: Any) -> None:
        """Write a folder that ``from_pretrained`` loads: for a PEFT model, its adapter. Call it on every rank.

        ``module`` is the Hugging Face model or one that holds it, and is needed only if several are in training.
        ``options``, such as ``max_shard_size``, go to that model's own ``save_pretrained``.
        """
        if not isinstance(module, nn.Module | None):
            raise ConfigurationError(
                f"save_pretrained() got a {type(module).__name__} after the path. Pass the model, or nothing."
            )
        found = pretrained.find_model([state.module for state in self.states] if module is None else [module])
        holder = next((model for model in self.models.held if found in model.module.modules()), None)
        with self.models.using(holder) if holder else nullcontext(), operation("save_pretrained", sealed=True):
            state = self.state if holder else self._released_state_of(found)
            if state is None and self._kept_shards(found):
                raise ConfigurationError(
                    f"save_pretrained() cannot write this {type(found).__name__}: a run has failed and left it in "
                    "shards. Build it again, and load a checkpoint."
                )
            pretrained.save(found, state, self.context, path, options)

    def _released_state_of(self, module: nn.Module) -> TrainingState | None:
        """Of a model that split itself, and so has stayed in parts."""
        states = (self.released_state(each.module) for each in self.states if module in each.module.modules())
        return next((each for each in states if isinstance(each, PartitionedState)), None)

    def _kept_shards(self, module: nn.Module) -> bool:
        return self.needs.forward_communicates and any(
            not has_plain_values(each) or hasattr(each, "ds_id") for each in module.parameters()
        )

    @contextmanager
    def _showing(self, model: HeldModel, part: nn.Module, device: torch.device) -> Iterator[None]:
        with ExitStack() as shown:
            with self.models.using(model), operation("whole_weights", sealed=True):
                shown.enter_context(self.state.whole_weights(part, device))
                if self.replicas_agree:
                    shown.enter_context(edits_shared(self.replica_group, part))
                outer, self.shown_whole = self.shown_whole, (*self.shown_whole, part)
            try:
                yield
            except BaseException:
                with self.models.using(model):
                    self.shown_whole = outer
                raise
            with self.models.using(model), operation("whole_weights", sealed=True):
                self.shown_whole = outer
                shown.close()


def _outermost(module: nn.Module, wanted: set[nn.Module]) -> list[nn.Module]:
    """What of ``module`` is among ``wanted``: itself, or the insides of a handle or of another wrapper."""
    return [module] if module in wanted else [each for child in module.children() for each in _outermost(child, wanted)]
