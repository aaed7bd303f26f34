"""The FairScale strategy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.checkpoints import storage
from rankwise.checkpoints.state import Moments, PartitionedState, TrainingState
from rankwise.collectives import Collective
from rankwise.containers import map_tensors
from rankwise.errors import ConfigurationError
from rankwise.rank_zero import rank_zero_warn
from rankwise.strategies.base import Strategy
from rankwise.strategies.engine import MakeOptimizers
from rankwise.strategies.fairscale.compat import BORROWED
from rankwise.strategies.fairscale.gradients import OwnedGradients
from rankwise.strategies.fairscale.partition import Partition
from rankwise.strategies.gradients import parameters_of
from rankwise.strategies.needs import Needs, Package
from rankwise.strategies.optimizer_kinds import ELEMENTWISE, has_known_step, refuse_if_it_needs_all_weights
from rankwise.strategies.refusals import unused_parameters_error


class FairScale(Strategy):
    """Whole weights on each rank. One rank owns each parameter: it gets the gradient, keeps the moments and updates it.

    The optimizer stays the user's own object, so its schedulers and hooks work. It skips what other ranks own,
    because that has no gradient here.

    Args:
        find_unused_parameters: Allow parameters that get no gradient in a step, on some ranks or all. Gradients are
            then reduced after backward. False reduces and frees each one as soon as backward has produced it.
        **options: The options of every strategy.
    """

    needs = Needs(
        distributed_type="ddp_sharded",
        packages=(Package(name="fairscale", minimum="0.4.13", install="pip install 'rankwise[fairscale]'"),),
        partitions_state=True,
    )

    def __init__(self, *, find_unused_parameters: bool = True, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(find_unused_parameters, bool):
            raise ConfigurationError(
                f"FairScale(find_unused_parameters={find_unused_parameters!r}) is not a boolean. Pass True or False."
            )
        self.find_unused_parameters = find_unused_parameters

    def prepare(self, module: nn.Module, make_optimizers: MakeOptimizers) -> None:
        BORROWED.require()
        super().prepare(module, make_optimizers)
        for optimizer in self.optimizers:
            self._check_optimizer(optimizer)
        for name, layer in module.named_modules():
            if self.optimizers and getattr(layer, "sparse", None) is True:
                raise ConfigurationError(
                    f"{name} has sparse=True, and strategy={self.plan.strategy!r} reduces only dense gradients. "
                    "Drop sparse=True, or use strategy='ddp'."
                )
        self._partition = Partition(module, self.collective, self.optimizers)
        self.gradients: OwnedGradients = self._partition.gradients
        self.state = _OwnedState(module, self.optimizers, self._partition.owners, self.collective)

    def _check_optimizer(self, optimizer: Optimizer) -> None:
        cause = f"strategy={self.plan.strategy!r} gives each rank the gradients and state of some parameters only"
        refuse_if_it_needs_all_weights(optimizer, cause)
        if self.world_size > 1 and not has_known_step(optimizer, (*ELEMENTWISE, "Adafactor", "Muon")):
            rank_zero_warn(
                f"{cause}. {type(optimizer).__name__} is right if it updates each parameter on its own, as LAMB and "
                "Lion do. If it takes a statistic over all gradients, or swaps the weights, use strategy='ddp'."
            )

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.gradients.withdraw_spent()  # so that the model meets its parameters' own classes
        return super().forward(function, *args, **kwargs)

    def run_backward(self, loss: Tensor, differentiate: Callable[[Tensor], None]) -> None:
        partition = self._partition
        partition.resume_accumulating()
        scaled = self.scale_loss(loss)
        if self.syncing and not self.find_unused_parameters:
            if missed := partition.reduce_during(lambda: differentiate(scaled)):
                fix = "If that is intended, use strategy='ddp_sharded' or FairScale(find_unused_parameters=True)."
                raise unused_parameters_error(self.module, set(missed), self.rank, fix)
            return
        differentiate(scaled)
        if self.syncing:
            partition.reduce()

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        self._partition.resume_accumulating()
        self._partition.reduce()

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        self.gradients.offer(parameters_of(optimizer))  # also those that an earlier step has used
        super().unscale_gradients(optimizer)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        def leave_gradients_to_owners() -> Any:
            loss = closure()
            self.gradients.withdraw(parameters_of(optimizer))
            return loss

        loss = super().optimizer_step(optimizer, leave_gradients_to_owners, **kwargs)
        self._partition.share_weights(optimizer)
        self.gradients.offer(parameters_of(optimizer), spent=True)
        return loss

    def release(self, *, failed: bool) -> None:
        # With sharded checkpoints the moments stay with their owners: whole, they may not fit one rank.
        if not failed and not storage.is_sharded(self.context):
            for optimizer in self.optimizers:
                for parameter in parameters_of(optimizer):
                    if moments := self.state.read_moments(optimizer, parameter):
                        optimizer.state[parameter] = map_tensors(Tensor.cpu, moments)
            self.state = TrainingState(self.module, self.optimizers)
        # Whole moments may not fit the device, so the module joins them on the CPU.
        to_cpu = bool(self.optimizers) and not failed
        self._partition.close(torch.device("cpu") if to_cpu else self.device)
        del self._partition
        if to_cpu:
            self.module.cpu()
            for optimizer in self.optimizers:
                optimizer.state.update({key: map_tensors(Tensor.cpu, own) for key, own in optimizer.state.items()})


class _OwnedState(PartitionedState):
    gathers_gradients_on_read = True

    def __init__(
        self, module: nn.Module, optimizers: Sequence[Optimizer], owners: Mapping[Tensor, int], collective: Collective
    ) -> None:
        super().__init__(module, optimizers)
        self._owners = owners  # has no parameter that was never trained here: every rank keeps what state that has
        self._collective = collective

    def weights(self, *, keep: bool = True) -> dict[str, Any]:
        # Copies for a file, since the parameters are views of a few large buffers. Hooks run on the other ranks too.
        return super().weights(keep=True) if keep else self.module.state_dict()

    def whole_copy(self, parameter: Tensor, device: torch.device) -> nn.Parameter:
        copy = super().whole_copy(parameter, device)
        vars(copy).update(vars(parameter))
        return copy

    def load_weights(self, weights: Mapping[str, Any], *, strict: bool = True) -> None:
        self.module.load_state_dict(weights, strict=strict)

    def read_moments(self, optimizer: Optimizer, parameter: Tensor) -> Moments:
        owner = self._owners.get(parameter)
        moments = super().read_moments(optimizer, parameter)
        return moments if owner is None else self._collective.broadcast(moments, owner)

    def write_moments(self, optimizer: Optimizer, parameter: Tensor, moments: Moments) -> None:
        if self._owners.get(parameter) in (None, self._collective.rank):
            super().write_moments(optimizer, parameter, moments)
