"""Which rank owns each parameter, and the traffic to and from the owners."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.collectives import Collective
from rankwise.containers import to_device
from rankwise.errors import ConfigurationError
from rankwise.strategies.fairscale.gradients import OwnedGradients
from rankwise.strategies.gradients import parameters_of, used_on_any_rank

if TYPE_CHECKING:
    from fairscale.optim import OSS

# Over all owners. Small gradients travel together in buckets, which every rank keeps allocated.
_BUCKET_ELEMENTS = 2**24


class Partition:
    """OSS gives each parameter an owner, and broadcasts the updates. ShardedDataParallel reduces to the owners.

    A parameter joins when it is first trainable and in an optimizer, and keeps its owner from then on. So freezing,
    unfreezing and ``add_param_group`` never move optimizer state.
    """

    def __init__(self, module: nn.Module, collective: Collective, optimizers: Sequence[Optimizer]) -> None:
        self._module = module
        self._is_overlapping = False
        self.owners: dict[Tensor, int] = {}
        self.gradients = OwnedGradients(self.owners, collective)
        self._collective, self._optimizers = collective, optimizers
        self._shards: list[OSS] = []
        self._shard_of: dict[Tensor, OSS] = {}
        self._reducer: Any = None
        self._parameters: list[Tensor] = []
        """In the reducer's order."""
        self._bucket_views: dict[Tensor, Tensor] = {}
        self._flat_views: dict[Tensor, Tensor] = {}
        """Each parameter's place in the flat buffers that OSS broadcasts."""
        self._reduced: list[Tensor] = []
        self._add_new_parameters()

    # Assigning owners.

    def _add_new_parameters(self) -> None:
        known = len(self._shards)
        for optimizer in self._optimizers:
            new = [each for each in parameters_of(optimizer) if each.requires_grad and each not in self.owners]
            for dtype in dict.fromkeys(each.dtype for each in new):  # an OSS keeps its parameters in flat buffers
                self._add_shard(list(dict.fromkeys(each for each in new if each.dtype is dtype)))
        if len(self._shards) > known:
            self._build_reducer()
            for optimizer in self._optimizers:
                self._leave_state_with_owners(optimizer)

    def _add_shard(self, parameters: list[Tensor]) -> None:
        from fairscale.optim import OSS

        # OSS gives each to the emptiest rank, which comes out even only if the large ones go first.
        shard = OSS(sorted(parameters, key=Tensor.numel, reverse=True), optim=_UpdatedAlready)
        self._shards.append(shard)
        self._shard_of.update(dict.fromkeys(parameters, shard))
        self.owners.update(shard._param_to_rank)

    def _leave_state_with_owners(self, optimizer: Optimizer) -> None:
        """Adagrad makes its state at once, and an optimizer may come from a run that had other owners."""
        parameters = [each for each in parameters_of(optimizer) if each in self.owners]
        held = self._collective.gather_objects([bool(optimizer.state.get(each)) for each in parameters])
        for parameter, *holders in zip(parameters, *held, strict=True):
            owner, moments = self.owners[parameter], optimizer.state.pop(parameter, None)
            if any(holders) and not holders[owner]:
                moments = self._collective.broadcast(moments, holders.index(True))
            if moments and owner == self._collective.rank:
                optimizer.state[parameter] = {
                    key: value if key == "step" else to_device(value, parameter.device)
                    for key, value in moments.items()
                }

    def _build_reducer(self) -> None:
        from fairscale.nn.data_parallel import ShardedDataParallel

        self._remove_hooks()
        before = [(each, each.requires_grad, each.grad) for each in self.owners]
        for parameter in self.owners:
            parameter.requires_grad_(True).grad = None
        has_one_dtype = len({each.dtype for each in self.owners}) == 1  # as a bucket has
        self._reducer = reducer = ShardedDataParallel(
            nn.ParameterList(self.owners),
            list(self._shards),
            sync_models_at_startup=False,
            reduce_buffer_size=_BUCKET_ELEMENTS // self._collective.size if has_one_dtype else 0,
        )
        reducer.refresh_trainable()
        self._parameters = reducer._trainable_params
        self._flat_views = {each: each.data for each in self.owners}
        self._bucket_views = {each: each.grad for each in self._parameters if each.grad is not None}
        self._disarm()
        # For a loss.backward() that goes round the strategy.
        reducer._grad_hooks += [node.register_prehook(self._undo_mean) for node in reducer._grad_accs]
        for index, node in enumerate(reducer._grad_accs):
            reducer._grad_hooks.append(node.register_prehook(partial(self._check_gradient, index)))
        for parameter, requires_grad, gradient in before:
            parameter.requires_grad_(requires_grad).grad = gradient

    # Gradients.

    def resume_accumulating(self) -> None:
        """Call before gradients are added to, or reduced."""
        self._undo_mean()
        self._add_new_parameters()

    def _undo_mean(self, *_: object) -> None:
        """A gradient that was reduced and not zeroed becomes the ranks' sum, since it is about to be divided again."""
        self.gradients.withdraw()
        for parameter in self._reduced:
            if parameter.grad is not None:
                parameter.grad.mul_(self._collective.size)
        self._reduced = []

    def _check_gradient(self, index: int, gradients: Sequence[Tensor | None]) -> None:
        if gradients[0] is not None and gradients[0].is_sparse:
            raise ConfigurationError(
                f"{self._name(index)} got a sparse gradient, and FairScale reduces only dense ones. "
                "Drop sparse=True, or use strategy='ddp'."
            )
        if self._is_overlapping and not self._reducer._grad_to_be_reduced[index]:
            raise ConfigurationError(
                f"{self._name(index)} got a second gradient in one backward pass, after its first was reduced, as "
                "when a block runs twice under reentrant checkpointing. Pass use_reentrant=False, or use "
                "strategy='ddp_sharded', which reduces after backward."
            )

    def _name(self, index: int) -> str:
        names = (name for name, each in self._module.named_parameters() if each is self._parameters[index])
        return next(names, "A parameter of the optimizer")

    def reduce_during(self, backward: Callable[[], None]) -> list[Tensor]:
        """Reduce each gradient as ``backward`` produces it. Returns the trainable parameters that got none."""
        if self._reducer is None or not all(each.requires_grad for each in self._parameters):
            backward()  # what is frozen for now, as by toggle_optimizer, may hold an earlier gradient on some ranks
            if not (missed := [each for each in self._parameters if each.requires_grad and each.grad is None]):
                self.reduce()
            return missed
        waiting = self._arm(set(self._parameters))
        self._is_overlapping = True
        try:
            backward()
        finally:
            self._is_overlapping = False
        self._finish(set(self._parameters))
        return [each for each, waits in zip(self._parameters, waiting, strict=True) if waits]

    def reduce(self) -> None:
        """Reduce the gradients that any rank has, in an order that all share."""
        if self._reducer is None or not (expected := set(used_on_any_rank(self._collective, self._parameters))):
            return
        self._arm(expected)
        for parameter in expected:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self._reducer.reduce()
        self._reducer._flush_reduce_calls()
        self._finish(expected)

    def _arm(self, expected: set[Tensor]) -> list[bool]:
        """What the wrapper's forward does, but a step may hold several forward passes, or none. Returns a live list."""
        # zero_grad cuts gradients loose from their buckets, and FairScale would go on reducing the stale contents.
        for parameter, view in self._bucket_views.items():
            if parameter.grad is None:
                parameter.grad = view.zero_()
            elif parameter.grad is not view:
                parameter.grad = view.copy_(parameter.grad.detach())
        self._reducer._clear_counters()
        self._reducer._grad_to_be_reduced = waiting = [each in expected for each in self._parameters]
        return waiting

    def _disarm(self) -> None:
        self._reducer._grad_to_be_reduced = [False] * len(self._parameters)

    def _finish(self, expected: set[Tensor]) -> None:
        self._disarm()
        for parameter in self._parameters:
            if parameter in expected and self.owners[parameter] == self._collective.rank:
                self._reduced.append(parameter)
            else:
                parameter.grad = None
        self.gradients.offer(expected)

    # Weights.

    def share_weights(self, optimizer: Optimizer) -> None:
        """After ``optimizer`` has stepped, send what each rank updated to the others."""
        touched = {self._shard_of.get(parameter) for parameter in parameters_of(optimizer)}
        for parameter, view in self._flat_views.items():
            # After `parameter.data = ...` or cuDNN's flatten_parameters(), OSS would broadcast the abandoned memory.
            if parameter.data_ptr() != view.data_ptr() and self._shard_of[parameter] in touched:
                parameter.data = view.copy_(parameter.data)
        for shard in self._shards:
            if shard in touched:
                shard.step()

    def close(self, device: torch.device) -> None:
        """Leave ordinary parameters, each with memory of its own on ``device``. Does not communicate."""
        self.gradients.withdraw()
        self._remove_hooks()
        for parameter in self.owners:
            parameter.grad = None  # only the owner had it
            parameter.data = parameter.data.to(device, copy=True)

    def _remove_hooks(self) -> None:
        if self._reducer is not None:
            for hook in self._reducer._grad_hooks:
                hook.remove()


class _UpdatedAlready:
    """What OSS gets in place of an optimizer of its own making, which the user's schedulers would not reach."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self.param_groups = groups

    def step(self) -> None:
        """The user's optimizer has stepped."""
