"""A strategy as one member of a job: its plan, its launch, its ranks and its collectives."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from rankwise.clusters.base import Topology
from rankwise.clusters.membership import Membership
from rankwise.collectives import Collective, SerialCollective
from rankwise.collectives.rendezvous import Seat
from rankwise.collectives.torch_group import join_world
from rankwise.collectives.turns import note_joined
from rankwise.errors import ConfigurationError
from rankwise.health.control import Control
from rankwise.health.preemption import preemptible
from rankwise.health.supervision import supervised
from rankwise.launchers import LAUNCHERS, Launcher
from rankwise.options import Options
from rankwise.plan import Plan
from rankwise.precision import Precision
from rankwise.rank_zero import rank_zero_info, set_thread_rank
from rankwise.strategies.needs import Needs

T = TypeVar("T")
M = TypeVar("M", bound="Member")


class Member:
    """The part of a strategy that knows no model."""

    needs: Needs = Needs()
    given_options: Mapping[str, Any] = {}
    _plan: Plan | None = None

    def __init__(self, **options: Any) -> None:
        Options.parse(options, {})
        self.given_options = options

    def __repr__(self) -> str:
        if self._plan is None:
            return f"<{type(self).__name__}, not connected>"
        return f"<{type(self).__name__}: rank {self.rank} of {self.world_size}, node {self.node_rank}, {self.device}>"

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if self._plan is not None:  # connections do not travel
            serial = SerialCollective(self.device)
            state.update(collective=serial, control=Control(serial), joined=False)
        return state

    # What an author may override.

    def check(self, plan: Plan) -> None:
        """Raise ``ConfigurationError`` for what ``needs`` cannot express. Runs before any process starts."""

    def notes(self) -> dict[str, str]:
        """Further lines for the printed plan, by label."""
        return {}

    def make_launcher(self) -> Launcher:
        return LAUNCHERS[self.plan.launcher]()

    def find_seat(self, seat: Seat) -> Seat:
        """The first thing that a rank runs. An engine with its own rendezvous learns rank zero's address here."""
        return seat

    def open_collective(self, seat: Seat) -> Collective:
        """Join the other ranks. Runs at every launch, with the device already pinned."""
        options = self.plan.options
        backend = options.process_group_backend or self.plan.parts.accelerator.backend
        return join_world(
            seat, self.device, backend=backend, timeout=options.timeout, shared_memory=options.shared_memory
        )

    # Plan and launch.

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            raise ConfigurationError(
                f"This {type(self).__name__} has no plan yet. Pass it to rankwise.connect() or to a Trainer."
            )
        return self._plan

    def bind(self: M, plan: Plan) -> M:
        """This strategy, set to run ``plan``. One that serves another plan already is copied first."""
        bound = self if self._plan is None else copy.copy(self)
        bound._start_over(plan)
        return bound

    def _start_over(self, plan: Plan) -> None:
        self._plan = plan
        self.topology: Topology = plan.layout.topology
        self.device: torch.device = plan.parts.accelerator.device(plan.devices[self.local_rank])
        self.collective: Collective = SerialCollective(self.device)
        self.control = Control(self.collective)
        self.joined = False
        self._announced = False

    def launch(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run ``function(strategy, *args, **kwargs)`` on every rank.

        Returns this rank's result or, after a spawn or fork, that of the node's first rank.
        """
        if not self._announced and self.rank == 0:
            rank_zero_info("%s", self.plan.describe(self.notes()))
        self._announced = True
        return cast(T, self.make_launcher().launch(self.plan, _Job(self, function, args, kwargs)))

    @contextmanager
    def _seated(self, seat: Seat) -> Iterator[None]:
        plan = self.plan
        seat = self.find_seat(seat)
        self.topology = seat.layout.topology
        if seat.is_thread:
            set_thread_rank(self.rank)
        elif self.world_size > 1:
            os.environ.update(Membership(plan.cluster, seat.layout).variables())
        self.device = plan.parts.accelerator.activate(plan, plan.devices[self.local_rank])
        if plan.threads is not None:
            torch.set_num_threads(plan.threads)
        had_group = dist.is_initialized()
        try:
            with supervised(seat, plan.options):
                self.collective = self.open_collective(seat)
                self.control = Control(self.collective)
                self.joined = True
                if self.world_size > 1:
                    note_joined(self.collective, self.topology)
                with preemptible(self.control, plan), self._working():
                    yield
        finally:
            # A job of several ranks lasts until the processes end. A group of one would only block the next plan.
            if self.world_size == 1 and dist.is_initialized() and not had_group:
                dist.destroy_process_group()
                self.collective = SerialCollective(self.device)
                self.control = Control(self.collective)

    @contextmanager
    def _working(self) -> Iterator[None]:
        yield

    # Ranks and collectives.

    @property
    def precision(self) -> Precision:
        return self.plan.parts.precision

    @property
    def rank(self) -> int:
        return self.topology.rank

    @property
    def global_rank(self) -> int:
        """``rank``, under Lightning's name."""
        return self.topology.rank

    @property
    def local_rank(self) -> int:
        return self.topology.local_rank

    @property
    def node_rank(self) -> int:
        return self.topology.node_rank

    @property
    def world_size(self) -> int:
        return self.topology.world_size

    @property
    def is_rank_zero(self) -> bool:
        return self.topology.rank == 0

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


@dataclass
class _Job:
    strategy: Member
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, seat: Seat) -> Any:
        with self.strategy._seated(seat):
            return self.function(self.strategy, *self.args, **self.kwargs)
