"""One XLA device. XLA records operations and runs them later, so what matters here is where each graph ends."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.collectives import Collective, SerialCollective
from rankwise.collectives.rendezvous import Rendezvous
from rankwise.errors import ConfigurationError
from rankwise.launchers import Launcher
from rankwise.plan import Plan
from rankwise.strategies.base import Strategy
from rankwise.strategies.engine import MakeOptimizers
from rankwise.strategies.needs import Needs, Package
from rankwise.strategies.xla import runtime
from rankwise.strategies.xla.counters import Counters
from rankwise.strategies.xla.placement import HostState, move

_HOST = torch.device("cpu")


class OnXLA(Strategy):
    """What one XLA device needs, alone or as a replica."""

    needs = Needs(
        distributed_type="xla",
        accelerators=("tpu", "xla"),
        plugin_accelerators=False,
        precisions=("32-true", "bf16-mixed", "bf16-true"),
        packages=(Package(name="torch-xla", minimum="2.9", install="pip install 'rankwise[xla]' 'torch==2.9.*'"),),
        inference_mode=False,
    )

    def __init__(self, *, debug: bool = False, **options: Any) -> None:
        if not isinstance(debug, bool):
            raise ConfigurationError(f"debug={debug!r} is not a boolean. Pass True or False.")
        self.debug = debug
        super().__init__(**options)

    def check(self, plan: Plan) -> None:
        if plan.options.process_group_backend is not None:
            raise ConfigurationError(
                f"process_group_backend={plan.options.process_group_backend!r} cannot carry XLA tensors. Drop it."
            )
        if plan.remote:
            raise ConfigurationError(
                f"launcher={plan.launcher!r} starts ranks on other machines, but XLA devices are counted on this one. "
                "Run the script on each TPU host instead."
            )
        runtime.check_chips_are_free(plan)

    def make_launcher(self) -> Launcher:
        runtime.check_chips_are_free(self.plan)  # again, since another plan may have run after this one was made
        return super().make_launcher()

    def notes(self) -> dict[str, str]:
        on_tpus = runtime.accelerator_of(self.plan).chips
        return super().notes() | ({} if on_tpus else {"xla": "on XLA's CPU devices, not on a TPU"})

    def device_as_default(self, *, building: bool) -> AbstractContextManager[object]:
        return nullcontext()  # on the device, initialising the weights would compile graphs, and draw other numbers

    def prepare(self, module: nn.Module, make_optimizers: MakeOptimizers) -> None:
        move(module, _HOST)  # so that casting and the broadcast of initial weights compile nothing
        self.precision.convert_module(module)
        self.wrapper = self.wrap(module)
        move(module, self.device)
        self.optimizers = make_optimizers()
        self.state = HostState(module, self.optimizers)
        self._counters = Counters() if self.debug else None

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outputs = super().forward(function, *args, **kwargs)
        if not torch.is_grad_enabled():  # evaluation: no optimizer step will end this graph
            self.end_graph()
        return outputs

    def run_backward(self, loss: Tensor, differentiate: Callable[[Tensor], None]) -> None:
        # Autograd's own threads know no XLA device if a CPU backward has run before, and no replica's rank.
        with torch.autograd.set_multithreading_enabled(False):
            super().run_backward(loss, differentiate)
        if not self.syncing:
            self.end_graph()

    def sync_buffers(self) -> None:
        self.end_graph()
        if self._counters is not None:
            self._counters.after_step()

    def end_graph(self) -> None:
        """Compile what is pending, unless it is known, and start it. The host goes on to the next batch meanwhile."""
        import torch_xla

        torch_xla.sync()

    def release(self, *, failed: bool) -> None:
        if failed and self.world_size > 1:
            return  # the pending graph may hold a collective
        self.end_graph()
        move(self.module, _HOST, self.optimizers)
        if self._counters is not None:
            self._counters.summarise()


class SingleXLA(OnXLA):
    """One process on one TPU or XLA device.

    Args:
        debug: Report compilations, graphs run and transfers.
        **options: The options of every strategy.
    """

    needs = replace(
        OnXLA.needs, launchers=("in_process", "spawn", "fork", "*"), several_devices=False, several_nodes=False
    )

    def open_collective(self, seat: Rendezvous) -> Collective:
        runtime.open_device(self.plan, self.topology, ranks_per_process=1)
        return SerialCollective(self.device)
