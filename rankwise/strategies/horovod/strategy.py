"""The Horovod strategy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.clusters.horovodrun import Horovodrun
from rankwise.collectives import Collective
from rankwise.collectives.rendezvous import Rendezvous
from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError
from rankwise.plan import Plan
from rankwise.strategies.base import Strategy
from rankwise.strategies.engine import MakeOptimizers
from rankwise.strategies.horovod import joining, library
from rankwise.strategies.horovod.gradients import Averaging
from rankwise.strategies.needs import Needs


class Horovod(Strategy):
    """A replica on each rank, whose gradients are averaged over Horovod while backward runs.

    Everything else travels over a torch.distributed group of the same ranks, which users' code may call too.

    Args:
        compression: "fp16" sends gradients as float16.
        scale_lr: Take each step with the learning rate times the world size. Optimizers, schedulers, loggers and
            checkpoints keep the unscaled rate.
        **options: The options of every strategy.
    """

    needs = Needs(distributed_type="horovod", plugin_accelerators=False, packages=(library.PACKAGE,))

    def __init__(self, *, compression: str | None = None, scale_lr: bool = False, **options: Any) -> None:
        if compression not in (None, "fp16"):
            raise ConfigurationError(f"compression={compression!r} is not known. Pass 'fp16', or None for none.")
        if not isinstance(scale_lr, bool):
            raise ConfigurationError(f"scale_lr={scale_lr!r} is not a boolean. Pass True or False.")
        self.compression, self.scale_lr = compression, scale_lr
        super().__init__(**options)

    def check(self, plan: Plan) -> None:
        if plan.remote:  # this machine's Horovod is not the ranks'
            return
        library.check_build(plan)
        if plan.world_size > 1 and plan.launcher != "spawn":  # spawned ranks do not inherit this process's Horovod
            joining.check_running_job(plan.layout.topology)

    def notes(self) -> dict[str, str]:
        settings = ["fp16 compression"] if self.compression else []
        settings += [f"learning rate x {self.world_size}"] if self.scale_lr else []
        return super().notes() | ({"horovod": ", ".join(settings)} if settings else {})

    def find_seat(self, seat: Rendezvous) -> Rendezvous:
        if self.plan.cluster == Horovodrun.name and seat.layout.external and joining.launcher_serves_horovod():
            with operation("Horovod's rendezvous"):
                return joining.rendezvous_from_horovod(seat, self.plan.options.timeout)
        return seat

    def open_collective(self, seat: Rendezvous) -> Collective:
        if self.plan.remote:
            library.check_build(self.plan)
        self._started_horovod = library.running_as() is None
        with operation("Horovod's rendezvous"):
            if self._started_horovod:
                joining.start_horovod(seat, self.plan.options.timeout)
            if self.world_size > 1:
                joining.check_running_job(self.topology)
                self._check_device_types()  # first: with different back ends, torch's rendezvous would hang
        return super().open_collective(seat)

    def _check_device_types(self) -> None:
        types = library.load().allgather_object(self.device.type, name="rankwise.devices")
        if len(set(types)) > 1:
            found = " and ".join(f"rank {types.index(kind)} runs on {kind}" for kind in dict.fromkeys(types))
            raise ConfigurationError(
                f"Horovod needs every rank on the same type of device, but {found}. "
                "Name one with accelerator=, and check that each rank sees such a device."
            )

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            with super()._working():
                yield
            if self.world_size > 1 and self.plan.launcher not in ("in_process", "subprocess", "external"):
                # These ranks end without running exit handlers, which Horovod would report as a lost connection.
                self.barrier()
                library.load().shutdown()
        finally:
            # A job of one would only block the next plan. But MPI cannot start twice in a process.
            if self.world_size == 1 and self._started_horovod and not library.load().mpi_enabled():
                library.load().shutdown()

    def prepare(self, module: nn.Module, make_optimizers: MakeOptimizers) -> None:
        super().prepare(module, make_optimizers)
        for optimizer in self.optimizers:
            if self.scale_lr and any(group.get("lr") is None for group in optimizer.param_groups):
                raise ConfigurationError(
                    f"scale_lr=True, but this {type(optimizer).__name__} has a parameter group without a learning "
                    "rate. Give it one, or drop scale_lr."
                )
            # Horovod scripts restore a checkpoint on rank zero alone, and count on a broadcast.
            if self.world_size > 1 and not hasattr(optimizer, "consolidate_state_dict"):
                first = self.broadcast(optimizer.state_dict() if self.is_rank_zero else {})
                if not self.is_rank_zero:
                    optimizer.load_state_dict(first)

    def run_backward(self, loss: Tensor, differentiate: Callable[[Tensor], None]) -> None:
        if not self.syncing or self.world_size == 1:
            super().run_backward(loss, differentiate)
            return
        averaging = Averaging(self.collective, list(self.module.parameters()), compress=self.compression is not None)
        with averaging.overlapping():
            differentiate(self.scale_loss(loss))
        averaging.finish()

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        if self.world_size > 1 and parameters:
            Averaging(self.collective, parameters, compress=self.compression is not None).finish()

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        if not self.scale_lr:
            return super().optimizer_step(optimizer, closure, **kwargs)
        with ExitStack() as scaled:

            def closure_with_own_rates() -> object:  # it runs the user's code, which may read or set them
                scaled.close()
                loss = closure()
                scaled.enter_context(_scaled_rates(optimizer, self.world_size))
                return loss

            scaled.enter_context(_scaled_rates(optimizer, self.world_size))
            return super().optimizer_step(optimizer, closure_with_own_rates, **kwargs)


@contextmanager
def _scaled_rates(optimizer: Optimizer, factor: int) -> Iterator[None]:
    rates = [(group, group["lr"]) for group in optimizer.param_groups]
    for group, rate in rates:
        group["lr"] = rate * factor
    try:
        yield
    finally:
        for group, rate in rates:
            group["lr"] = rate
