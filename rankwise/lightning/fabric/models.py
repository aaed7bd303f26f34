"""Fabric's finished models and optimizers, which come in any order, in the hands of a plain loop's strategy."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from rankwise.checkpoints.state import TrainingState
from rankwise.data.splitting import MicroBatch
from rankwise.errors import ConfigurationError
from rankwise.strategies import Strategy
from rankwise.strategies.gradients import parameters_of
from rankwise.strategies.models import HeldModel
from rankwise.strategies.parameter_classes import restore_classes

Places = Mapping[tuple[nn.Module, str], Tensor]


@dataclass(eq=False)
class ModelInUse:
    module: nn.Module
    handle: nn.Module
    """What ``strategy.setup`` returned. It changes if the engine has to take the model again, with its optimizer."""
    compiling: Mapping[str, Any] | None = None
    compiled: Callable[..., Any] | None = None
    replaced: dict[Tensor, Tensor] = field(default_factory=dict)
    """The parameters in whose place the engine has put others."""

    @property
    def call(self) -> Callable[..., Any]:
        return self.handle if self.compiled is None else self.compiled


class FabricModels:
    def __init__(self, core: Strategy) -> None:
        self._core = core
        self._in_use: weakref.WeakValueDictionary[nn.Module, ModelInUse] = weakref.WeakValueDictionary()
        self._trained_by: weakref.WeakKeyDictionary[Optimizer, list[HeldModel]] = weakref.WeakKeyDictionary()
        self.parallelize: Callable[[nn.Module, DeviceMesh], nn.Module] | None = None
        """From Fabric's ``ModelParallelStrategy``."""
        self.forwards: Counter[bool] = Counter()
        """How many have run, by whether gradients were on."""
        self._holders: list[ModelInUse] = []
        self._passed_over: MicroBatch | None = None
        self._is_in_backward = False
        self._trains_in_eval_mode: bool | None = None
        """None until the first backward pass."""

    def __reduce__(self) -> tuple[object, ...]:
        return FabricModels, (self._core,), {"parallelize": self.parallelize}  # a copy of a strategy has no models

    # Set-up.

    def set_up(
        self, module: nn.Module, optimizers: Sequence[Optimizer], compiling: Mapping[str, Any] | None = None
    ) -> ModelInUse:
        before = _parameters_by_place(module)
        if self.parallelize is not None and module not in self._in_use:
            module = self.parallelize(module, self._core.mesh)
            if not isinstance(module, nn.Module):
                raise ConfigurationError(f"parallelize_fn returned {module!r}. Return the module.")
        model = self._in_use[module] = self._in_use.get(module) or ModelInUse(module, module)
        model.compiling = compiling
        self._hand_over(model, optimizers, before)
        return model

    def _hand_over(self, model: ModelInUse, optimizers: Sequence[Optimizer], before: Places) -> None:
        core, module = self._core, model.module
        if not any(held.module is module for held in core.models.held):
            restore_classes(module.parameters())  # which init_module may have guarded

        def replaced() -> dict[Tensor, Tensor]:
            now = _parameters_by_place(module)
            return {old: now[place] for place, old in before.items() if now.get(place, old) is not old}

        def followed(_: nn.Module) -> list[Optimizer]:
            for optimizer in optimizers:
                if not (optimizer.state and core.needs.partitions_state):  # then the engine has state to shard
                    _follow(optimizer, replaced(), TrainingState(module))
            return list(optimizers)

        # An optimizer may follow, so the model is set up for training. But that would end another one's under ZeRO.
        may_train = core.needs.several_optimizers and any(each.requires_grad for each in module.parameters())
        model.handle, _ = core.setup(lambda: module, followed if optimizers or may_train else None)
        model.compiled = None if model.compiling is None else torch.compile(model.handle, **model.compiling)
        # A user's parallelize_fn leaves the old parameters their memory, so those must not be kept.
        model.replaced = replaced() if self.parallelize is None else {}
        self._trained_by.update({optimizer: [core.models.held[-1]] for optimizer in optimizers})

    def add_optimizer(self, optimizer: Optimizer) -> None:
        core = self._core
        for held in core.models.held:
            if (model := self._in_use.get(held.module)) is not None:
                with core.models.using(held):
                    _follow(optimizer, model.replaced, core.state)
        tensors = set(parameters_of(optimizer))
        owners = [held for held in core.models.held if not tensors.isdisjoint(held.module.parameters())]
        if core.needs.partitions_state and (len(owners) != 1 or not tensors <= set(owners[0].module.parameters())):
            raise ConfigurationError(
                f"setup_optimizers() got a {type(optimizer).__name__} whose parameters are not all in one model that "
                f"is set up, which strategy={core.plan.strategy!r} needs. Hold them in one nn.Module, and pass that "
                "to setup_module() first. Or use strategy='ddp'."
            )
        owners = sorted(owners, key=lambda held: not held.is_trained) or core.models.trained[-1:]
        if not owners:  # tensors of no model
            holder = nn.Module()
            vars(holder)["_parameters"].update(
                {str(place): each for place, each in enumerate(parameters_of(optimizer))}
            )
            self._holders.append(self.set_up(holder, [optimizer]))
        elif owners[0].is_trained and core.needs.several_optimizers:
            core._add_optimizer(owners[0], optimizer)
            self._trained_by[optimizer] = owners
        else:
            module = owners[0].module
            model = self._in_use.get(module) or ModelInUse(module, module)
            self._hand_over(model, [optimizer], _parameters_by_place(module))

    def require_placed(self, module: nn.Module) -> None:
        core = self._core
        for name, parameter in () if core.needs.forward_communicates else module.named_parameters():
            if parameter.device != core.device:
                raise ConfigurationError(
                    f"move_to_device=False was passed, and {name} is on {parameter.device}, but a rank's whole model "
                    f"goes to its device, {core.device}. Drop the argument, or use this model without setup()."
                )

    # The step.

    def note_forward(self, module: nn.Module) -> None:
        if torch.compiler.is_compiling():  # a count in the graph would have it compiled again at each call
            return
        self.forwards[torch.is_grad_enabled()] += 1
        if torch.is_grad_enabled() and module.training:
            self._core.feed.leave_evaluations()

    def backward(self, loss: Tensor, *args: Any, mean_over: float | Tensor | None = None, **options: Any) -> None:
        core = self._core
        options |= zip(("gradient", "retain_graph", "create_graph", "inputs"), args, strict=False)
        trained, optimized = core.models.trained, self._optimized()
        if not optimized:
            self._require_no_optimizer(mean_over)
        self._is_in_backward = True
        try:
            if trained:
                core.backward(loss, mean_over=mean_over, **options)
            else:
                loss.backward(**options)
        finally:
            self._is_in_backward = False
        self._trains_in_eval_mode = not any(held.module.training for held in trained)
        # Among several models the strategy reduces what it has optimizers for, and a loop may keep its own.
        for held in trained if len(trained) > 1 and core.syncing and not core.needs.partitions_state else ():
            if held.was_called and held not in optimized:
                with core.models.using(held):
                    core.reduce_gradients(list(held.module.parameters()))

    def _optimized(self) -> list[HeldModel]:
        return [held for owners in self._trained_by.values() for held in owners if held in self._core.models.held]

    def _require_no_optimizer(self, mean_over: object) -> None:
        core = self._core
        if mean_over is not None:
            cause = "mean_over"
        elif not any(each.requires_grad for held in core.models.held for each in held.module.parameters()):
            return
        elif core.needs.partitions_state or not core.needs.several_optimizers:
            cause = f"strategy={core.plan.strategy!r}"
        else:
            return
        raise ConfigurationError(
            f"fabric.backward() was called with no optimizer set up, and {cause} needs one. Pass it to "
            "fabric.setup(model, optimizer) or fabric.setup_optimizers(optimizer), and use what that returns."
        )

    def refuse_unscaled_backward(self, gradient: Tensor) -> None:
        if not self._is_in_backward:
            raise ConfigurationError(
                f"precision={self._core.plan.precision!r} scales the loss, which loss.backward() leaves out. "
                "Call `fabric.backward(loss)`."
            )

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        core = self._core
        self._passed_over = core.feed.micro_batch if core.is_accumulating else None
        loss = core.step(optimizer, closure, zero_grad=False)
        for held in self._trained_by.get(optimizer, [])[1:]:
            if held in core.models.held:
                held.was_called = False
                with core.models.using(held):
                    core.sync_buffers()
        return loss

    @property
    def is_within_a_step(self) -> bool:
        """``global_batch_size`` waits for more rows, so the gradients so far have to stay."""
        batch = self._core.feed.micro_batch
        return self._passed_over is not None and batch is not None and (batch is self._passed_over or batch.index > 0)

    @contextmanager
    def using(self, optimizer: Optimizer) -> Iterator[Optimizer]:
        """Inside, the strategy shows the model of ``optimizer``, which is given without Fabric's wrapper."""
        if optimizer not in self._trained_by and getattr(optimizer, "optimizer", self) in self._trained_by:
            optimizer = optimizer.optimizer  # type: ignore[attr-defined]
        if optimizer not in self._trained_by:  # one that the loop steps by itself
            self.add_optimizer(optimizer)
        with self._core.models.using(self._core._model_of(optimizer)):
            yield optimizer

    @property
    def are_evaluating(self) -> bool:
        """All are in eval mode, and that means something: a pretrained model may be trained in it."""
        held = self._core.models.held
        if not held or any(each.module.training for each in held):
            return False
        return not self._trained_by if self._trains_in_eval_mode is None else not self._trains_in_eval_mode


def _parameters_by_place(module: nn.Module) -> Places:
    """Not by name, which a wrapper around a layer changes."""
    return {(layer, name): each for layer in module.modules() for name, each in layer.named_parameters(recurse=False)}


def _follow(optimizer: Optimizer, replaced: Mapping[Tensor, Tensor], state: TrainingState) -> None:
    """Point an optimizer that was built before set-up at the parameters that the model has now."""
    for group in optimizer.param_groups:
        for place, old in enumerate(group["params"]):
            if old in replaced:
                group["params"][place] = replaced[old]
                if moments := optimizer.state.pop(old, None):
                    state.write_moments(optimizer, replaced[old], moments)
