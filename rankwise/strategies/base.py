"""A strategy as a plain loop uses it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.checkpoints import plain
from rankwise.clusters.base import Layout
from rankwise.collectives.control import Flag
from rankwise.collectives.rank_order import note_joined
from rankwise.collectives.rendezvous import Rendezvous
from rankwise.context import RankContext
from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError
from rankwise.health.preemption import preemptible
from rankwise.health.timings import Timings
from rankwise.rank_zero import rank_zero_info
from rankwise.strategies.gradients import highest_on_any_rank
from rankwise.strategies.handle import ModelHandle
from rankwise.strategies.host import ModelHost
from rankwise.strategies.joining import as_rank, placed
from rankwise.strategies.models import HeldModel
from rankwise.strategies.needs import Workload

T = TypeVar("T")


class Strategy(ModelHost):
    """How training is spread over ranks. Subclass it, override what differs, and register it under a name.

    Args:
        **options: The fields of ``rankwise.options.Options``, such as ``timeout`` and ``launcher``.
    """

    def launch(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run ``function(strategy, *args, **kwargs)`` on every rank.

        Returns this rank's result or, after a spawn or fork, that of the node's first rank.
        """
        self._announce()
        work = partial(self._run_rank, function, args, kwargs)
        return self.timer.through(partial(self.make_launcher().launch, self.plan), work)

    def _launching(self) -> AbstractContextManager[None]:
        """A launch around a block, for a launcher that only starts the other ranks and then calls its work."""
        self._announce()
        return self._as_rank(self.make_launcher().launch(self.plan, lambda rendezvous: rendezvous))

    def _announce(self) -> None:
        if not self._announced and self.rank == 0:
            rank_zero_info("%s", self.plan.describe(self.notes()))
        self._announced = True

    def _run_rank(
        self, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any], rendezvous: Rendezvous
    ) -> T:
        with self._as_rank(rendezvous):
            return function(self, *args, **kwargs)

    @contextmanager
    def _as_rank(self, rendezvous: Rendezvous) -> Iterator[None]:
        rendezvous = self.find_seat(rendezvous)
        self._plan = plan = placed(self.plan, rendezvous)
        try:
            with as_rank(plan, rendezvous) as device:
                self._stand_alone(replace(plan.layout, topology=rendezvous.layout.topology), device)
                if plan.remote:  # torch turns a scaler off when it is made in a caller that lacks the device
                    self.scaler = self._make_scaler()
                self.collective = self.open_collective(rendezvous)  # first: data_replica may ask the groups
                self.context = self.context.joined(self.data_replica, splits_batch=self.splits_batch)
                self.feed.rebind(self.context)
                self.joined = True
                if self.world_size > 1:
                    note_joined(self.collective, self.topology)
                with (
                    preemptible(self.context.control, plan) if self.catches_signals else nullcontext(),
                    self.timer.recording(self.context),
                    self._working(),
                ):
                    yield
        finally:
            if self.world_size == 1 and not self.collective.is_open:
                self._stand_alone(self.context.layout, self.device)

    def _stand_alone(self, layout: Layout, device: torch.device) -> None:
        self.context = replace(RankContext.alone(layout, device, self.plan.options), warned=self.context.warned)
        self.feed.rebind(self.context)

    def timings(self) -> Timings:
        """Where the time of training has gone, for the job and for each rank. Never communicates."""
        return self.timer.timings()

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        self.collective.barrier()

    def reduce(self, value: T, op: str = "mean") -> T:
        """A tensor, a number or a container of them, reduced by "mean", "sum", "min", "max" or "product"."""
        return cast(T, self.collective.reduce(value, op))

    def all_gather(self, value: object, *, sync_grads: bool = False) -> Any:
        """Each tensor or number in ``value``, stacked over the ranks along a new first dimension."""
        return self.collective.all_gather(value, sync_grads=sync_grads)

    def gather_objects(self, value: T) -> list[T]:
        """Every rank's picklable object, in rank order."""
        return self.collective.gather_objects(value)

    def broadcast(self, value: T, src: int = 0) -> T:
        """Rank ``src``'s picklable object."""
        return self.collective.broadcast(value, src)

    def setup(
        self,
        make_model: Callable[[], nn.Module],
        make_optimizer: Callable[..., Optimizer | Sequence[Optimizer]] | None = None,
    ) -> tuple[Any, Any]:
        """Build the model and ``make_optimizer(model)``, when and where the engine needs them.

        Returns the model to call, and the optimizer: a tuple if the factory gives several, None without a factory.
        Call it again for a further model. An earlier one is released once the loop no longer holds it, or if the new
        one has some of its layers.
        """
        self._require_launch("setup")
        for name, factory, example in (
            ("make_model", make_model, "lambda: Net()"),
            ("make_optimizer", make_optimizer, "lambda model: torch.optim.AdamW(model.parameters())"),
        ):
            if isinstance(factory, nn.Module | Optimizer):
                raise ConfigurationError(
                    f"{name} is a finished {type(factory).__name__}, but the engine decides when and where to build "
                    f"it. Pass a function, as in `{example}`."
                )
        if not self._holds_several_models:
            self.detach()
        self._release_dropped()
        for earlier in self.models.trained:
            earlier.was_called = False
            if make_optimizer is not None and not self.needs.several_optimizers:
                self._release(earlier)  # first, so that the factory can read it, and has its memory
        with self.precision.building(), self.building():
            module = make_model()
        if not isinstance(module, nn.Module):
            raise ConfigurationError(f"make_model returned {module!r}. Return a torch.nn.Module.")
        several = False

        def make_optimizers() -> list[Optimizer]:
            nonlocal several
            if make_optimizer is None:
                return []
            made = make_optimizer(module)
            several = isinstance(made, list | tuple)
            optimizers = list(made) if isinstance(made, list | tuple) else [made]
            if not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
                raise ConfigurationError(
                    f"make_optimizer returned {made!r}. Return an optimizer or a list of them, "
                    "and build schedulers afterwards on what setup() returns."
                )
            return optimizers  # type: ignore[return-value]

        is_trainable = any(parameter.requires_grad for parameter in module.parameters())
        workload = Workload(training=make_optimizer is not None or (self.provides_optimizer and is_trainable))
        for earlier in list(self.models.held):
            is_rival = workload.training and earlier.is_trained and not self.needs.several_optimizers
            if is_rival or _overlap(earlier.module, module):
                self._release(earlier)
        model = self._add_model(module, make_optimizers, workload)
        handle = ModelHandle(model, self)
        model.handle, self._may_have_dropped = weakref.ref(handle), True
        return handle, tuple(self.optimizers) if several else next(iter(self.optimizers), None)

    @property
    def _holds_several_models(self) -> bool:
        if self.needs.several_models is not None:
            return self.needs.several_models
        return type(self).release.__module__.startswith("rankwise.strategies.")  # else it may undo the next set-up too

    def shard(self, loader: Iterable[Any], *, train: bool = True) -> Iterable[Any]:
        """This rank's batches, on the device. Each pass over the result is the next epoch."""
        self._require_launch("shard")
        self.feed.after_training_pass = self._after_epoch
        return self.feed.shard(loader, self.place, train=train)

    def _after_epoch(self) -> None:
        for model in self.models.trained:
            with self.models.using(model):
                self.checks.after_epoch()

    def _require_launch(self, method: str) -> None:
        if not self.joined:
            raise ConfigurationError(
                f"strategy.{method}() was called outside a launch, where no ranks exist. "
                "Put the loop in a function, and call rankwise.connect(...).launch(that_function)."
            )

    @property
    def is_filler(self) -> bool:
        """True while the current evaluation batch only keeps this rank in step. Leave it out of your results."""
        return self.feed.is_filler

    def gather_outputs(self, outputs: T) -> T:
        """The outputs for the loader's whole batch, with gradients, where ranks split it (``ddp2``, ``dp``)."""
        return outputs

    @property
    def is_accumulating(self) -> bool:
        """True during a batch after which ``global_batch_size`` waits for more rows: ``step`` then changes nothing."""
        return self.feed.micro_batch is not None and not self.feed.micro_batch.is_last

    def backward(self, loss: Tensor | None, *, mean_over: float | Tensor | None = None, **kwargs: Any) -> None:
        """Use in place of ``loss.backward(**kwargs)``.

        ``mean_over`` is how many items the loss is a mean of. The step is then a mean over the items of all ranks and
        all backward passes, so do not divide the loss. 0, or None for the loss, skips this rank's batch.
        """
        if not self.models.trained:
            raise ConfigurationError(
                "strategy.backward() was called with no model in training. "
                "Call strategy.setup(make_model, make_optimizer) first, inside the launch."
            )
        first, *others = self._models_in_backward()
        if others and (mean_over is not None or self.feed.micro_batch is not None):
            raise ConfigurationError(
                "mean_over and global_batch_size weigh the gradients of one model, but several trained models have "
                "run since their last step. Call the others under torch.no_grad(), or hold all in one nn.Module."
            )
        # With several, the loss may miss any of them, so no engine can reduce while backward runs.
        with self.models.using(first), self.accumulate(self.is_accumulating or bool(others)):
            self.stepper.backward(loss, lambda scaled: scaled.backward(**kwargs), mean_over=mean_over)
        for model in (first, *others) if others else ():
            with self.models.using(model), self.accumulate(self.is_accumulating):
                self.checks.after_shared_backward()

    def _models_in_backward(self) -> list[HeldModel]:
        """Collective: the trained models that have run since their last step or else, those that the loop holds."""
        trained = self.models.trained
        if len(trained) == 1:
            return trained
        claims = highest_on_any_rank(
            self.collective, (2 if each.was_called else not each.is_dropped for each in trained)
        )
        return [model for model, claim in zip(trained, claims, strict=True) if claim == max(claims)]

    def step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any] | None = None,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        zero_grad: bool = True,
    ) -> Any:
        """Clip, update the weights and zero the gradients. ``closure`` is for optimizers such as LBFGS."""
        model = self._model_of(optimizer)
        for name, limit in (("clip_norm", clip_norm), ("clip_value", clip_value)):
            if limit is not None and not limit > 0:
                raise ConfigurationError(f"{name}={limit!r} is not above 0. Pass None to turn clipping off.")
        if self.is_accumulating:
            with self.models.using(model), self.accumulate():
                return self.stepper.pass_over(closure)
        if self._may_have_dropped:  # `model, optimizer = strategy.setup(...)` still held the old model during setup
            self._may_have_dropped = False
            self._release_dropped(keep=model)
        with self.models.using(model):
            clip = partial(self.stepper.clip, optimizer, norm=clip_norm, value=clip_value)
            loss = self.stepper.update(optimizer, closure, clip)
            if zero_grad:
                optimizer.zero_grad()
            for scheduler in self.schedulers:
                scheduler.step()
        model.was_called = False
        self.context.control.poll()
        self.saves.check(self.context.control)
        return loss

    def _model_of(self, optimizer: Optimizer) -> HeldModel:
        for model in self.models.trained:
            with self.models.using(model):
                if any(optimizer is own for own in self.optimizers):
                    return model
        if self.needs.several_optimizers and self._holds_several_models:
            cause = "A model is released once the loop no longer holds it, or when a later one shares its layers."
        else:
            cause = (
                f"strategy={self.plan.strategy!r} trains one model at a time, and a further setup() releases the "
                "earlier one. Hold all networks in one nn.Module, or use strategy='ddp' or 'fsdp'."
            )
        raise ConfigurationError(
            f"strategy.step() got a {type(optimizer).__name__} that strategy.setup() did not return, or whose model "
            f"has been released. {cause}"
        )

    @property
    def should_stop(self) -> bool:
        """True on all ranks from the same step on, once one was signalled or has set this. Save and return then."""
        return bool(self.context.control.agreed)

    @should_stop.setter
    def should_stop(self, stop: bool) -> None:
        if stop:
            self.context.control.request(Flag.STOP)

    def save(self, path: str | os.PathLike[str], /, **items: Any) -> None:
        """Write the model, optimizers, anything with a ``state_dict`` and plain values. Call it on every rank."""
        for model in self.models.trained:
            with self.models.using(model), operation("save_checkpoint", sealed=True):
                self.checks.before_checkpoint()
        with self._as_trained():
            plain.save(self, path, items)

    def _as_trained(self) -> AbstractContextManager[None]:
        """A scheduler that the strategy's settings define belongs to the trained model, which need not be the last."""
        return self.models.using(self.models.trained[-1]) if self.models.trained else nullcontext()

    def load(self, path: str | os.PathLike[str], /, *, weights_only: bool = True, **items: Any) -> dict[str, Any]:
        """Restore ``items`` in place, and return the checkpoint's other values. Call it on every rank."""
        with self._as_trained():
            return plain.load(self, path, items, weights_only=weights_only)

    def resume(
        self, path: str | os.PathLike[str], /, *, weights_only: bool = True, **items: Any
    ) -> dict[str, Any] | None:
        """``load``, but only if this job saved ``path`` before it was requeued or restarted. Otherwise None."""
        with self._as_trained():
            return plain.resume(self, path, items, weights_only=weights_only)


def _overlap(left: nn.Module, right: nn.Module) -> bool:
    return left is right or not set(left.parameters()).isdisjoint(right.parameters())
