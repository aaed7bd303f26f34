"""A strategy as an engine: where its rank is, and the methods that an author overrides."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Protocol, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from rankwise.checkpoints.saves import Saves
from rankwise.checkpoints.state import TrainingState
from rankwise.clusters.base import Topology
from rankwise.collectives import Collective
from rankwise.collectives.rendezvous import Rendezvous
from rankwise.collectives.torch_group import join_world
from rankwise.containers import to_device
from rankwise.context import RankContext
from rankwise.data import Feed
from rankwise.data.fillers import metrics_untouched
from rankwise.errors import ConfigurationError
from rankwise.health.timings import Timer
from rankwise.launchers import Launcher, launcher_named
from rankwise.options import Options
from rankwise.plan import Plan
from rankwise.precision import Precision
from rankwise.strategies import replicas
from rankwise.strategies.buffers import SharedBuffers
from rankwise.strategies.gradients import Gradients, parameters_of, used_on_any_rank
from rankwise.strategies.needs import Needs, Workload
from rankwise.strategies.redirect import call_through

MakeOptimizers = Callable[[], list[Optimizer]]
E = TypeVar("E", bound="Engine")


class Loop(Protocol):
    """What a loop that keeps its own count and its own list of optimizers, as a Trainer does, shows of them."""

    global_step: int
    optimizers: list[Optimizer]


class Engine:
    """The defaults are plain data parallelism: whole replicas, whose gradients are averaged after backward."""

    needs: Needs = Needs()
    """What this strategy requires and can do."""
    given_options: Mapping[str, Any] = {}
    _plan: Plan | None = None
    provides_optimizer = False
    """True when the strategy's own settings define the optimizer, so that the user need not."""
    module: nn.Module
    """The user's model."""
    wrapper: nn.Module
    """What forward passes go through."""
    state: TrainingState
    shared_buffers: SharedBuffers
    loop: Loop | None = None
    gradients = Gradients()
    """An engine that partitions them sets its own in ``prepare``."""

    def __init__(self, **options: Any) -> None:
        Options.parse(options, {})
        self.given_options = options

    def __repr__(self) -> str:
        if self._plan is None:
            return f"<{type(self).__name__}, not connected>"
        return f"<{type(self).__name__}: rank {self.rank} of {self.world_size}, node {self.node_rank}, {self.device}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"joined": False}

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if self._plan is None or not self.attached:
            return super().__reduce_ex__(protocol)
        # An engine at work holds hooks and connections. Its copy knows the plan and the rank, and has no model.
        return _rebuilt, (type(self), self._as_constructed, self.plan), {"context": self.context}

    @property
    def plan(self) -> Plan:
        """What was decided for this job, and why."""
        if self._plan is None:
            raise ConfigurationError(
                f"This {type(self).__name__} has no plan yet. Pass it to rankwise.connect() or to a Trainer."
            )
        return self._plan

    def bind(self: E, plan: Plan) -> E:
        """This strategy, set to run ``plan``. One that serves another plan already is copied first."""
        if self._plan is None:
            self._as_constructed = dict(vars(self))
        bound = self if self._plan is None else copy.copy(self)
        bound._start_over(plan)
        return bound

    def _start_over(self, plan: Plan) -> None:
        self._plan = plan
        device = plan.parts.accelerator.device(plan.devices[plan.layout.topology.local_rank])
        self.context = RankContext.alone(plan.layout, device, plan.options)
        self.feed = Feed(self.context)
        self.saves = Saves()
        self.timer = Timer()
        self.joined = False
        self._announced = False
        self.catches_signals = True
        """False where the loop does not read ``should_stop``, so that SIGTERM has to end a launch by itself."""
        self.attached = False
        self.workload = Workload()
        self.optimizers: list[Optimizer] = []
        self.schedulers: list[Any] = []
        """Schedulers that the strategy's own settings define. The loop steps them after each optimizer step."""
        self.scaler: Any = self._make_scaler()
        """Has ``state_dict`` and ``load_state_dict`` in ``GradScaler``'s layout, or is None."""
        self.syncing = True
        """False inside ``accumulate()``."""
        self.shown_whole: tuple[nn.Module, ...] = ()
        """The modules for which ``whole_weights()`` is open."""

    def _make_scaler(self) -> object:
        return self.precision.make_scaler(self.device)

    # Where this rank is.

    @property
    def topology(self) -> Topology:
        return self.context.topology

    @property
    def device(self) -> torch.device:
        """This rank's device."""
        return self.context.device

    @device.setter
    def device(self, device: torch.device) -> None:
        self.context = replace(self.context, device=device)

    @property
    def collective(self) -> Collective:
        return self.context.world

    @collective.setter
    def collective(self, world: Collective) -> None:
        self.context = replace(self.context, world=world)

    @property
    def precision(self) -> Precision:
        return self.plan.parts.precision

    @property
    def rank(self) -> int:
        """This process's number in the job, from 0."""
        return self.context.rank

    @property
    def global_rank(self) -> int:
        """``rank``, under Lightning's name."""
        return self.context.rank

    @property
    def local_rank(self) -> int:
        """This process's number on its node, from 0."""
        return self.topology.local_rank

    @property
    def node_rank(self) -> int:
        """This node's number, from 0."""
        return self.topology.node_rank

    @property
    def world_size(self) -> int:
        """The number of ranks on all nodes."""
        return self.topology.world_size

    @property
    def is_rank_zero(self) -> bool:
        """True on one rank of the job: the one to print and write files."""
        return self.topology.rank == 0

    @property
    def mesh(self) -> DeviceMesh:
        """The ranks along "data_parallel" and "tensor_parallel", as ``data_replica`` groups them."""
        return self.context.mesh

    @property
    def uses_mesh(self) -> bool:
        """True where the model's code expects ``mesh``, which a LightningModule then gets as ``device_mesh``."""
        return False

    @property
    def splits_batch(self) -> bool:
        return type(self).take_share is not Engine.take_share

    @property
    def replica_group(self) -> Collective:
        """The ranks that hold the same weights. Those that read the same rows and split no batch split the model."""
        return self.collective if self.splits_batch else self.context.data_parallel

    @property
    def replicas_agree(self) -> bool:
        """False where the ranks' weights are meant to differ."""
        return self.needs.partitions_state or self.plan.options.check_replicas

    # What an author may override.

    def check(self, plan: Plan) -> None:
        """Raise ``ConfigurationError`` for what ``needs`` cannot express. Runs before any process starts."""

    def notes(self) -> dict[str, str]:
        """Further lines for the printed plan, by label."""
        return {}

    def make_launcher(self) -> Launcher:
        """What starts the ranks. By default, the launcher that the plan names."""
        return launcher_named(self.plan.launcher)

    def find_seat(self, seat: Rendezvous) -> Rendezvous:
        """The first thing that a rank runs. An engine with its own rendezvous learns rank zero's address here."""
        return seat

    def open_collective(self, seat: Rendezvous) -> Collective:
        """Join the other ranks. Runs at every launch, with the device already pinned."""
        options = self.plan.options
        backend = options.process_group_backend or self.plan.parts.accelerator.backend
        return join_world(
            seat, self.device, backend=backend, timeout=options.timeout, shared_memory=options.shared_memory
        )

    @property
    def data_replica(self) -> tuple[int, int]:
        """Which part of each loader this rank reads, and how many parts there are."""
        return self.rank, self.world_size

    def building(self) -> AbstractContextManager[Any]:
        """The context in which the model is constructed."""
        return nullcontext()

    def device_as_default(self, *, building: bool) -> AbstractContextManager[object]:
        """Put new tensors on this rank's device, unless the model may not fit there. ``building()`` may follow."""
        return nullcontext() if self.needs.forward_communicates else self.device

    def prepare(self, module: nn.Module, make_optimizers: MakeOptimizers) -> None:
        """Set ``wrapper``, ``optimizers`` and ``state``, in the order that the engine needs."""
        self.precision.convert_module(module)
        module.to(self.device)
        self.wrapper = self.wrap(module)
        self.optimizers = make_optimizers()
        self.state = TrainingState(module, self.optimizers)

    def wrap(self, module: nn.Module) -> nn.Module:
        """Make the replicas agree, and return what forward passes should go through."""
        replicas.broadcast_module(self.collective, module)
        return module

    def take_share(self, batch: Any) -> Any:
        """This rank's part of a batch that several ranks have read."""
        return batch

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call ``function``, which uses the model, as if it were the model's ``forward``."""
        uncounted = self.context.repeats_rows or self.feed.batch_share == 0
        with self.precision.computing(self.device), metrics_untouched() if uncounted else nullcontext():
            return call_through(self.wrapper, self.module, function, *args, **kwargs)

    def finish_step(self, outputs: Any, step_end: Callable[[Any], Any] | None) -> Any:
        """Turn this rank's outputs into the step's. ``step_end`` is the user's ``training_step_end`` or its like."""
        return outputs if step_end is None else step_end(outputs)

    def run_backward(self, loss: Tensor, differentiate: Callable[[Tensor], None]) -> None:
        """Call ``differentiate(loss)``. If ``self.syncing``, leave the accumulated gradients averaged over ranks."""
        differentiate(self.scale_loss(loss))
        if self.syncing:
            self.reduce_gradients(list(self.module.parameters()))

    @property
    def backward_communicates(self) -> bool:
        """True if ranks meet in every backward pass, even while accumulating, so that none can sit one out."""
        return self.needs.forward_communicates or self.gradients.reduces_every_backward or self.plan.sync_batchnorm

    def backward_leaves(self) -> Iterable[Tensor]:
        """The tensors in which backward leaves gradients. Override it if forward swaps parameters for others."""
        return chain(self.module.parameters(), *map(parameters_of, self.optimizers))

    def share_of_count(self, loss: Tensor) -> float:
        """How much of the ``mean_over`` that came with ``loss`` is this rank's to count."""
        return float(not self.feed.has_no_rows)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss if self.scaler is None else self.scaler.scale(loss)

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Average gradients over the ranks. Also called before a step whose last backward was not synchronised."""
        replicas.average_gradients(self.collective, parameters)

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        """Divide the loss scale, if there is one, out of the optimizer's gradients."""
        if self.scaler is not None:
            self.gradients.unscale(optimizer, self.scaler)

    def clip_gradients(self, optimizer: Optimizer, *, norm: float | None, value: float | None) -> None:
        """Clip the synchronised, unscaled gradients. Exactly one of ``norm`` and ``value`` is given."""
        self.gradients.clip(parameters_of(optimizer), norm=norm, value=value)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        """Call ``closure``, which leaves the gradients ready, and update the weights. Returns the closure's loss."""
        if self.scaler is None:
            return optimizer.step(closure=closure, **kwargs)
        loss = closure()
        self.scaler.step(optimizer, **kwargs)
        return loss

    def sync_buffers(self) -> None:
        """After each step, make buffers such as BatchNorm's statistics agree, so that every rank evaluates alike."""
        self.shared_buffers.copy_with(partial(replicas.broadcast_tensors, self.replica_group))

    def adopt_parameters(self, parameters: Sequence[Tensor]) -> None:
        """Take in tensors that an optimizer has gained, and that did not exist at set-up. Or refuse them."""
        if self.needs.forward_communicates:
            names: dict[Tensor, str] = {each: name for name, each in self.module.named_parameters()}
            new = [names.get(each, f"a tensor of shape {list(each.shape)}") for each in parameters]
            raise ConfigurationError(
                f"The optimizer has gained {replicas.listed(new)} during training, but strategy={self.plan.strategy!r} "
                "shards a model once, at set-up. Build the layer at the start and freeze it until it is needed, or "
                "use strategy='ddp'."
            )
        # After a backward pass it is too late to make them agree, and the replica check will name any that do not.
        if not used_on_any_rank(self.replica_group, parameters):
            replicas.broadcast_tensors(self.replica_group, parameters)

    def release(self, *, failed: bool) -> None:
        """Undo ``prepare``: leave an ordinary module with the trained weights, and a ``state`` that can still be saved.

        With ``failed``, other ranks may be gone: do not communicate.
        """

    def released_state(self, module: nn.Module) -> TrainingState:
        """How to read and write a model that is not attached."""
        return TrainingState(module)

    def _check_optimizer(self, optimizer: Optimizer) -> None:
        """Refuse or warn of an optimizer that this engine would get wrong."""

    def check_workload(self, workload: Workload) -> None:
        if workload.training and workload.manual and not self.needs.manual_optimization:
            raise ConfigurationError(
                f"strategy={self.plan.strategy!r} cannot run a module with automatic_optimization=False. "
                "Use automatic optimization, or strategy='ddp'."
            )

    def place(self, batch: object) -> Any:
        """A loader's batch as the model needs it: this rank's share, in the right dtype, on the device."""
        share = self.take_share(batch)
        if self.device.type == "cuda":  # a cast on the host would leave pinned memory, and the copy would block
            return self.precision.convert_input(to_device(share, self.device))
        return to_device(self.precision.convert_input(share), self.device)

    @contextmanager
    def accumulate(self, enabled: bool = True) -> Iterator[None]:
        """Around forward and backward: add to the gradients without communicating. Divide the loss yourself."""
        previous = self.syncing
        self.syncing = previous and not enabled
        try:
            yield
        finally:
            self.syncing = previous


def _rebuilt(kind: type[E], attributes: dict[str, Any], plan: Plan) -> E:
    engine = object.__new__(kind)
    vars(engine).update(attributes)
    return engine.bind(plan)
