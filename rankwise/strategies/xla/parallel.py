"""Data parallelism over XLA devices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rankwise.collectives import Collective, SerialCollective
from rankwise.collectives.rendezvous import Rendezvous
from rankwise.collectives.xla import GraphReduce, ReduceOverThreads, Step, XLACollective, reduce_over_tpus
from rankwise.collectives.xla_group import join_hosts
from rankwise.errors import ConfigurationError
from rankwise.launchers import Launcher
from rankwise.launchers.xla import Threads
from rankwise.plan import Plan
from rankwise.strategies.gradients import used_on_any_rank
from rankwise.strategies.xla import runtime
from rankwise.strategies.xla.single import OnXLA


class XLA(OnXLA):
    """A replica on each TPU or XLA device, in new processes that return to the caller.

    Args:
        threads: On XLA's CPU devices, make the replicas threads of one process, where XLA's own all-reduce reaches
            them. By default each has a process, and gradients pass through the host. On a TPU the chip decides.
        debug: Report compilations, graphs run and transfers.
        **options: The options of every strategy.
    """

    needs = replace(OnXLA.needs, launchers=("spawn", "fork", "*"))

    def __init__(self, *, threads: bool | None = None, debug: bool = False, **options: Any) -> None:
        if not isinstance(threads, bool | None):
            raise ConfigurationError(f"threads={threads!r} is not a boolean. Pass True or False.")
        self.threads = threads
        super().__init__(debug=debug, **options)

    def _ranks_per_process(self, plan: Plan) -> int:
        chips = runtime.accelerator_of(plan).chips
        return min(len(plan.devices), chips[0] if chips else len(plan.devices) if self.threads else 1)

    def check(self, plan: Plan) -> None:
        super().check(plan)
        chips, threaded = runtime.accelerator_of(plan).chips, self._ranks_per_process(plan) > 1
        if chips and self.threads not in (None, threaded):
            raise ConfigurationError(
                f"threads={self.threads}, but this TPU has {chips[0]} device(s) a chip, and a chip takes one process. "
                "Drop threads=."
            )
        if not plan.layout.external:  # another launcher may have named each process's own chip
            runtime.accelerator_of(plan).check_a_chip_each(len(plan.devices))
        if threaded and plan.launcher in ("external", "subprocess"):
            raise ConfigurationError(
                f"These XLA replicas are threads, but {plan.cluster} has started a process for each. "
                "Start one process a node, and let rankwise start the replicas."
            )
        if threaded and not chips and plan.num_nodes > 1:
            raise ConfigurationError(f"threads=True cannot reach {plan.num_nodes} nodes on the CPU. Drop it.")
        if threaded and plan.parts.precision.dtype is not None:
            raise ConfigurationError(
                f"precision={plan.precision!r} switches torch's default dtype, which all threads share, and these XLA "
                "replicas are threads. Use precision='bf16-mixed'."
            )

    def make_launcher(self) -> Launcher:
        per_process = self._ranks_per_process(self.plan)
        return Threads(super().make_launcher(), per_process) if per_process > 1 else super().make_launcher()

    def open_collective(self, seat: Rendezvous) -> Collective:
        runtime.open_device(self.plan, self.topology, ranks_per_process=self._ranks_per_process(self.plan))
        if self.world_size == 1:
            return SerialCollective(self.device)
        return XLACollective(self.device, join_hosts(seat, self.plan.options.timeout), self._graph_reduce(seat))

    def _graph_reduce(self, seat: Rendezvous) -> GraphReduce | None:
        if runtime.accelerator_of(self.plan).chips:
            return reduce_over_tpus
        return ReduceOverThreads(self.world_size, self.device) if seat.is_thread else None

    def end_graph(self) -> None:
        if isinstance(self.collective, XLACollective):
            self.collective.end_graph()
        else:
            super().end_graph()

    def _in_step(self, step: Step) -> AbstractContextManager[None]:
        return self.collective.in_step(step) if isinstance(self.collective, XLACollective) else nullcontext()

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._in_step("training" if torch.is_grad_enabled() else "evaluation"):
            return super().forward(function, *args, **kwargs)

    def run_backward(self, loss: Tensor, differentiate: Callable[[Tensor], None]) -> None:
        with self._in_step("training"):
            super().run_backward(loss, differentiate)

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        if not isinstance(collective := self.collective, XLACollective):
            return
        # Known without running anything. It also keeps a late rank from leaving the others inside XLA's all-reduce.
        if used := used_on_any_rank(collective, parameters):
            own = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in used]
            for parameter, total in zip(used, collective.all_reduce_many(own, "sum"), strict=True):
                parameter.grad = total / self.world_size

    def sync_buffers(self) -> None:
        # Integer buffers are counters that agree anyway, and a TPU cannot all-reduce int64.
        buffers = [buffer for buffer in self.module.buffers() if buffer.is_floating_point()]
        if buffers and isinstance(self.collective, XLACollective):
            with torch.no_grad():
                for buffer, first in zip(buffers, self.collective.broadcast_many(buffers), strict=True):
                    buffer.copy_(first)
        super().sync_buffers()
