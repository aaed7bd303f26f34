"""What both runs share: the points in training at which they are looked at."""

from __future__ import annotations

import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankwise.context import RankContext
from rankwise.data.choice import choose_reader
from rankwise.data.purpose import Purpose
from rankwise.data.reader import Reader
from rankwise.strategies import Strategy
from rankwise.strategies.stepper import Stepper
from rankwise.verify.batches import shapes_in
from rankwise.verify.evidence import Evidence, Loss, Operations, Site
from rankwise.verify.patching import Call, around, around_everywhere
from rankwise.verify.processes import failure
from rankwise.verify.request import Outcome, Request
from rankwise.verify.trace import Trace

_MOST_FOREIGN_STEPS = 20  # a script may fit something small before it trains
_ENGINE_SETTINGS = ("params", "fused", "foreach", "capturable")


class Observer(ABC):
    def __init__(self, request: Request, trace: Trace) -> None:
        self.request, self.trace = request, trace
        self.operations = Operations(self._note_dropout, self.on_draw)
        self.strategy: Strategy | None = None
        self.modules: list[nn.Module] = []
        """The models that have been set up."""
        self._latest_state: object = None
        self.steps = self.evaluations = self.loaders = 0
        """Optimizer steps, sets of gradients (LBFGS has several a step), and training loaders so far."""
        self.has_batches = self.is_clipping = False
        self._seen: set[Optimizer] = set()
        self._is_updating = False
        self._foreign_steps = 0
        self._generators: dict[str, Any] = {}

    @abstractmethod
    def on_setup(self, strategy: Strategy) -> None: ...

    @abstractmethod
    def training_reader(self, choose: Call, context: RankContext, loader: Iterable[Any]) -> Reader: ...

    @abstractmethod
    def on_batches(self, reader: Reader, batches: Iterator[Any]) -> Iterator[Any]: ...

    @abstractmethod
    def on_gradients(self, strategy: Strategy, optimizer: Optimizer) -> None:
        """They are synchronised and unscaled, and not yet clipped, which would hide a wrong scale."""

    @abstractmethod
    def on_update(self, strategy: Strategy) -> None: ...

    @abstractmethod
    def finish(self, strategy: Strategy, *, has_ended: bool = False) -> NoReturn:
        """``has_ended`` says that the script's training is over."""

    def on_draw(self, name: str, site: Site, numbers: Tensor) -> None:  # noqa: B027
        """May overwrite ``numbers``."""

    def install(self) -> None:
        around(Strategy, "launch", self._launch)
        around(Strategy, "_launching", self._launching)
        around(Strategy, "attach", self._set_up)
        around(Strategy, "setup", self._set_up)
        around(Strategy, "detach", self._detach)
        around(Stepper, "backward", self._backward)
        around(Stepper, "clip", self._clip)
        around(Stepper, "update", self._update)
        around(Reader, "__iter__", self._read)
        around_everywhere(choose_reader, self._choose_reader)
        nn.modules.module.register_module_forward_hook(self.operations.note_call, with_kwargs=True)
        register_optimizer_step_pre_hook(self._before_any_step)
        register_optimizer_step_post_hook(self._after_any_step)

    def _note_dropout(self) -> None:
        self.trace.note("dropout", "Dropout was turned off in both runs.")

    def _launch(self, launch: Call, strategy: Strategy, function: Call, /, *args: Any, **kwargs: Any) -> Any:
        def observed(*args: Any, **kwargs: Any) -> Any:
            try:
                with self.operations:
                    return function(*args, **kwargs)
            except Exception as error:  # before the script can catch it, or the other ranks can echo it
                self.trace.end(failure(error))
            finally:
                self.operations.watching = False

        return launch(strategy, observed, *args, **kwargs)

    @contextmanager
    def _launching(self, launched: Call, strategy: Strategy) -> Iterator[None]:
        """Fabric's launch for the rest of the script."""
        with launched(strategy), self.operations:
            yield

    def _set_up(self, set_up: Call, strategy: Strategy, *args: Any, **kwargs: Any) -> Any:
        self.operations.watching = False
        result = set_up(strategy, *args, **kwargs)
        workload = strategy.workload
        # A plain loop's frozen model counts, and a Trainer's validation before the fit does not.
        if (workload.training or workload.accumulation is None) and strategy.state is not self._latest_state:
            self.strategy, self._latest_state = strategy, strategy.state
            self.modules.append(strategy.module)
            self.operations.module_names |= {each: _own_name(name) for name, each in strategy.module.named_modules()}
            self.on_setup(strategy)
        self.operations.watching = bool(self.modules)
        return result

    def _detach(self, detach: Call, strategy: Strategy, *, failed: bool = False) -> None:
        if strategy.attached and self.steps and not failed:
            self.finish(strategy, has_ended=True)
        detach(strategy, failed=failed)

    def _choose_reader(self, choose: Call, context: RankContext, loader: Iterable[Any], purpose: Purpose) -> Any:
        if purpose is not Purpose.TRAIN:
            return choose(context, loader, purpose)
        self.loaders += 1
        return self.training_reader(choose, context, loader)

    def _read(self, start: Call, reader: Reader) -> Iterator[Any]:
        operations, training = self.operations, reader.purpose is Purpose.TRAIN

        def batches(source: Iterator[Any]) -> Iterator[Any]:
            while True:
                self._note_generators()
                operations.watching = False  # what a dataset draws is in the recorded batch
                try:
                    batch = next(source)
                except StopIteration:
                    return
                finally:
                    operations.watching = bool(self.modules)
                if training:
                    if not self.has_batches:
                        operations.evidence, self.has_batches = Evidence(), True
                    operations.evidence.shapes.append(shapes_in(batch))
                    self._generators = _generator_states()
                operations.watching &= training
                yield batch

        was_watching, operations.watching = operations.watching, False
        source = start(reader)
        operations.watching = was_watching
        return batches(self.on_batches(reader, source) if training else source)

    def _note_generators(self) -> None:
        before, self._generators = self._generators, {}
        now = _generator_states() if before else {}
        self.operations.evidence.uncontrolled += [name for name, state in before.items() if now[name] != state]

    def _backward(self, backward: Call, stepper: Stepper, loss: Tensor | None, *args: Any, **kwargs: Any) -> None:
        backward(stepper, loss, *args, **kwargs)
        feed, mean_over = stepper._engine.feed, kwargs.get("mean_over")
        items = None if mean_over is None else float(mean_over)
        is_part = items is not None or feed.micro_batch is not None
        weight = 0.0 if loss is None or feed.has_no_rows else feed.batch_weight if items is None else items
        value = 0.0 if loss is None else float(loss.detach().sum()) * (kwargs.get("divided_by", 1) if is_part else 1)
        self.operations.evidence.losses.append(Loss(value, weight, is_part, items))

    def _clip(self, clip: Call, stepper: Stepper, optimizer: Optimizer, **limits: Any) -> None:
        stepper.finish(optimizer)
        self._look_at_gradients(stepper._engine, optimizer)
        self.is_clipping = True
        clip(stepper, optimizer, **limits)
        self.is_clipping = False

    def _update(
        self,
        update: Call,
        stepper: Stepper,
        optimizer: Optimizer,
        closure: Callable[[], Any] | None,
        before_step: Call,
        **kwargs: Any,
    ) -> Any:
        def with_gradients() -> None:
            before_step()
            self._look_at_gradients(stepper._engine, optimizer)
            self._seen.discard(optimizer)

        self._is_updating = True
        loss = update(stepper, optimizer, closure, with_gradients, **kwargs)
        self._is_updating = False
        self._look_at_update(stepper._engine)
        return loss

    def _owner_of_own_step(self, optimizer: Optimizer) -> Strategy | None:
        """The strategy of an optimizer that a plain loop steps by itself."""
        owns = self.strategy is not None and any(optimizer is own for own in self.strategy.optimizers)
        return self.strategy if owns and not self._is_updating else None

    def _before_any_step(self, optimizer: Optimizer, *_: object) -> None:
        if (strategy := self._owner_of_own_step(optimizer)) is not None:
            self._look_at_gradients(strategy, optimizer)
            self._seen.discard(optimizer)

    def _after_any_step(self, optimizer: Optimizer, *_: object) -> None:
        if (strategy := self._owner_of_own_step(optimizer)) is not None:
            self._look_at_update(strategy)
        elif not (self._is_updating or self.steps or (self.strategy and self.strategy.optimizers)):
            self._foreign_steps += 1
            if self._foreign_steps > _MOST_FOREIGN_STEPS:
                message = (
                    f"The script trains with a {type(optimizer).__name__} that rankwise does not drive. "
                    "Use a Lightning Trainer, or make the optimizer in strategy.setup() after rankwise.connect()."
                )
                self.trace.end(Outcome(kind="undecided", message=message))

    def _look_at_gradients(self, strategy: Any, optimizer: Optimizer) -> None:
        if optimizer in self._seen:
            return
        self._seen.add(optimizer)
        self._note_generators()
        operations, groups = self.operations, strategy.state.groups(optimizer)
        operations.evidence.settings = {
            name if len(groups) == 1 else f"{name} of group {number}": float(value)
            if isinstance(value, Tensor)
            else value
            for number, group in enumerate(groups)
            for name, value in group.items()
            if name not in _ENGINE_SETTINGS and (isinstance(value, float | tuple) or getattr(value, "ndim", 1) == 0)
        }
        operations.watching = False
        self.on_gradients(strategy, optimizer)
        self.evaluations += 1
        operations.evidence, operations.watching = Evidence(), True
        self._generators = _generator_states()

    def _look_at_update(self, strategy: Any) -> None:
        self.operations.watching = False
        self.on_update(strategy)
        self.operations.watching = True
        self.steps += 1
        if self.steps >= self.request.steps:
            self.finish(strategy)


def parameters_in(strategy: Strategy) -> dict[str, Tensor]:
    named = strategy.module.named_parameters()
    return {_own_name(name): each for name, each in named if not (nn.parameter.is_lazy(each) or each.is_meta)}


def buffers_in(strategy: Strategy) -> dict[str, Tensor]:
    """Those that a checkpoint holds. The others are mostly caches, whose size may follow the batch."""
    return {
        _own_name(f"{prefix}.{name}".lstrip(".")): buffer
        for prefix, module in strategy.module.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set and not (nn.parameter.is_lazy(buffer) or buffer.is_meta)
    }


def trained_by(strategy: Strategy, optimizer: Optimizer) -> dict[str, Tensor]:
    names = {id(parameter): name for name, parameter in parameters_in(strategy).items()}
    parameters = [parameter for group in strategy.state.groups(optimizer) for parameter in group["params"]]
    return {names.get(id(each), f"the optimizer's parameter {place}"): each for place, each in enumerate(parameters)}


def _own_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_checkpoint_wrapped_module")


def _generator_states() -> dict[str, Any]:
    states: dict[str, Any] = {"Python's random module": random.getstate()}
    if numpy := sys.modules.get("numpy.random"):
        _, words, *place = numpy.get_state()
        states["numpy.random"] = (words.tobytes(), place)
    return states
