"""A strategy as a plain loop uses it."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from rankwise.checkpoints import plain
from rankwise.clusters.base import Layout
from rankwise.collectives.control import Flag
from rankwise.collectives.rank_order import note_joined
from rankwise.collectives.rendezvous import Rendezvous
from rankwise.context import RankContext
from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError
from rankwise.health.preemption import preemptible
from rankwise.rank_zero import rank_zero_info
from rankwise.strategies.batch_norm import synchronised_batch_norm
from rankwise.strategies.edits import edits_shared
from rankwise.strategies.engine import Engine, MakeOptimizers
from rankwise.strategies.gradients import Gradients, parameters_of
from rankwise.strategies.handle import ModelHandle
from rankwise.strategies.joining import as_rank, placed
from rankwise.strategies.needs import Workload
from rankwise.strategies.stepper import Stepper

T = TypeVar("T")


class Strategy(Engine):
    """How training is spread over ranks. Subclass it, override what differs, and register it under a name.

    Args:
        **options: The fields of ``rankwise.options.Options``, such as ``timeout`` and ``launcher``.
    """

    def launch(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run ``function(strategy, *args, **kwargs)`` on every rank.

        Returns this rank's result or, after a spawn or fork, that of the node's first rank.
        """
        if not self._announced and self.rank == 0:
            rank_zero_info("%s", self.plan.describe(self.notes()))
        self._announced = True
        return self.make_launcher().launch(self.plan, partial(self._run_rank, function, args, kwargs))

    def _run_rank(
        self, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any], rendezvous: Rendezvous
    ) -> T:
        rendezvous = self.find_seat(rendezvous)
        self._plan = plan = placed(self.plan, rendezvous)
        try:
            with as_rank(plan, rendezvous) as device:
                self._stand_alone(replace(plan.layout, topology=rendezvous.layout.topology), device)
                if plan.remote:  # torch turns a scaler off when it is made in a caller that lacks the device
                    self.scaler = self._make_scaler()
                splits_batch = type(self).take_share is not Engine.take_share
                self.context = self.context.joined(self.open_collective(rendezvous), splits_batch=splits_batch)
                self.feed.rebind(self.context)
                self.joined = True
                if self.world_size > 1:
                    note_joined(self.collective, self.topology)
                with preemptible(self.context.control, plan), self._working():
                    return function(self, *args, **kwargs)
        finally:
            if self.world_size == 1 and not self.collective.is_open:
                self._stand_alone(self.context.layout, self.device)

    def _stand_alone(self, layout: Layout, device: torch.device) -> None:
        self.context = replace(RankContext.alone(layout, device, self.plan.options), warned=self.context.warned)
        self.context = replace(self.context, data_replica=self.data_replica)  # which may depend on the topology
        self.feed.rebind(self.context)

    def attach(self, module: nn.Module, make_optimizers: MakeOptimizers, workload: Workload) -> None:
        """Take over a model that was built under ``building()``."""
        self.detach()
        self.check_workload(workload)
        self.module, self.workload, self.schedulers = module, workload, []
        self.stepper = Stepper(self)
        if self.plan.sync_batchnorm and workload.training and self.world_size > 1:
            self._on_detach.enter_context(synchronised_batch_norm(module, self.collective))
        with operation("model set-up"):
            self.prepare(module, lambda: self._checked(make_optimizers()))
        self.attached = True
        if self.world_size > 1 and workload.user_calls_backward:
            for each in chain(*map(parameters_of, self.optimizers)):
                if each.requires_grad and each.is_leaf and not nn.parameter.is_lazy(each):
                    self._on_detach.enter_context(each.register_post_accumulate_grad_hook(self.stepper.note_gradient))

    def detach(self, *, failed: bool = False) -> None:
        """Give the model back to the user."""
        with self._on_detach:
            if self.attached:
                try:
                    self.saves.finish(failed=failed)
                finally:
                    self.attached = False
                    with operation("model release"):
                        self.release(failed=failed)
                    self.wrapper, self.gradients = self.module, Gradients()
                    if self.needs.several_devices and self.device.type != "cpu":
                        gc.collect()  # the engines' objects hold device memory, and refer to each other

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.detach(failed=True)
            raise
        self.detach()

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

    @contextmanager
    def whole_weights(self, module: nn.Module | None = None, *, on_cpu: bool = False) -> Iterator[None]:
        """Inside, the parameters of the model, or of ``module``, are ordinary whole tensors. Enter it on every rank.

        Edits last, and reach all ranks. What was read stays valid afterwards. With ``on_cpu``, an engine that
        partitions the weights gathers them in the host's memory, for a model that does not fit one device.
        """
        if not isinstance(module, nn.Module | None):
            raise ConfigurationError(
                f"whole_weights() got a {type(module).__name__}. Pass the model, a submodule of it, or nothing."
            )
        if not self.attached:
            yield
            return
        module = self.module if module is None else module.module if isinstance(module, ModelHandle) else module
        shared = edits_shared(self.replica_group, module) if self.replicas_agree else nullcontext()
        outer = self.shown_whole
        with self.state.whole_weights(module, torch.device("cpu") if on_cpu else self.device), shared:
            self.shown_whole = (*outer, module)
            try:
                yield
            finally:
                self.shown_whole = outer

    def barrier(self) -> None:
        self.collective.barrier()

    def reduce(self, value: T, op: str = "mean") -> T:
        """A tensor, a number or a container of them, reduced by "mean", "sum", "min", "max" or "product"."""
        return cast(T, self.collective.reduce(value, op))

    def all_gather(self, value: Any, *, sync_grads: bool = False) -> Any:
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
        A strategy drives one model at a time, so hold several networks in one ``nn.Module``.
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
        self.detach()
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

        self.attach(module, make_optimizers, Workload(training=make_optimizer is not None or self.provides_optimizer))
        return ModelHandle(module, self), tuple(self.optimizers) if several else next(iter(self.optimizers), None)

    def shard(self, loader: Iterable[Any], *, train: bool = True) -> Iterable[Any]:
        """This rank's batches, on the device. Each pass over the result is the next epoch."""
        self._require_launch("shard")
        return self.feed.shard(loader, self.place, train=train)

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
        if not (self.attached and self.workload.training):
            raise ConfigurationError(
                "strategy.backward() was called with no model in training. "
                "Call strategy.setup(make_model, make_optimizer) first, inside the launch."
            )
        with self.accumulate(self.is_accumulating):
            self.stepper.backward(loss, lambda scaled: scaled.backward(**kwargs), mean_over=mean_over)

    def step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any] | None = None,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> Any:
        """Clip, update the weights and zero the gradients. ``closure`` is for optimizers such as LBFGS."""
        if not (self.attached and any(optimizer is own for own in self.optimizers)):
            raise ConfigurationError(
                f"strategy.step() got a {type(optimizer).__name__} that the latest strategy.setup() did not return. "
                "A strategy drives one model at a time: hold all networks in one nn.Module, and return all optimizers "
                "from make_optimizer."
            )
        for name, limit in (("clip_norm", clip_norm), ("clip_value", clip_value)):
            if limit is not None and not limit > 0:
                raise ConfigurationError(f"{name}={limit!r} is not above 0. Pass None to turn clipping off.")
        if self.is_accumulating:
            with self.accumulate():
                return self.stepper.pass_over(closure)
        clip = partial(self.stepper.clip, optimizer, norm=clip_norm, value=clip_value)
        loss = self.stepper.update(optimizer, closure, clip)
        optimizer.zero_grad()
        for scheduler in self.schedulers:
            scheduler.step()
        self.context.control.poll()
        self.saves.check(self.context.control)
        return loss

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
        plain.save(self, path, items)

    def load(self, path: str | os.PathLike[str], /, *, weights_only: bool = True, **items: Any) -> dict[str, Any]:
        """Restore ``items`` in place, and return the checkpoint's other values. Call it on every rank."""
        return plain.load(self, path, items, weights_only=weights_only)

    def resume(
        self, path: str | os.PathLike[str], /, *, weights_only: bool = True, **items: Any
    ) -> dict[str, Any] | None:
        """``load``, but only if this job saved ``path`` before it was requeued or restarted. Otherwise None."""
        return plain.resume(self, path, items, weights_only=weights_only)
