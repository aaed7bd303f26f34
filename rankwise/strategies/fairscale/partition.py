"""Which rank owns each parameter, and the traffic to and from the owners."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.collectives import Collective
from rankwise.strategies.engine import parameters_of


class Partition:
    """OSS deals out the parameters and broadcasts their updates. ShardedDataParallel reduces gradients to the owners.

    A parameter joins when it is first trainable and in an optimizer, and keeps its owner from then on. So freezing,
    unfreezing and ``add_param_group`` never move optimizer state.
    """

    def __init__(self, collective: Collective, optimizers: Sequence[Optimizer]) -> None:
        self._collective, self._optimizers = collective, optimizers
        self._shards: list[Any] = []
        self._shard_of: dict[Tensor, Any] = {}
        self._reducer: Any = None
        self._parameters: list[Tensor] = []
        """In the reducer's order."""
        self._reduced: list[Tensor] = []
        self._admit_newcomers()

    def owner(self, parameter: Tensor) -> int | None:
        """None for a parameter that has never been trained here. Every rank keeps what state it has."""
        shard = self._shard_of.get(parameter)
        return None if shard is None else int(shard._param_to_rank[parameter])

    def _admit_newcomers(self) -> None:
        known = len(self._shards)
        for optimizer in self._optimizers:
            new = [each for each in parameters_of(optimizer) if each.requires_grad and each not in self._shard_of]
            for dtype in dict.fromkeys(each.dtype for each in new):  # an OSS keeps its parameters in flat buffers
                self._add_shard(list(dict.fromkeys(each for each in new if each.dtype is dtype)))
        if len(self._shards) == known:
            return
        self._build_reducer()
        for optimizer in self._optimizers:  # Adagrad makes its state at once, and an optimizer may have been used
            for parameter in list(optimizer.state):
                if self.owner(parameter) not in (None, self._collective.rank):
                    del optimizer.state[parameter]

    def _add_shard(self, parameters: list[Tensor]) -> None:
        from fairscale.optim import OSS

        # OSS gives each to the emptiest rank, which comes out even only if the large ones go first.
        shard = OSS(sorted(parameters, key=Tensor.numel, reverse=True), optim=_UpdatedAlready)
        self._shards.append(shard)
        self._shard_of.update(dict.fromkeys(parameters, shard))

    def _build_reducer(self) -> None:
        from fairscale.nn.data_parallel import ShardedDataParallel

        self._remove_hooks()
        frozen_for_now = [each for each in self._shard_of if not each.requires_grad]
        for parameter in frozen_for_now:
            parameter.requires_grad_(True)
        self._reducer = ShardedDataParallel(
            nn.ParameterList(self._shard_of),
            list(self._shards),
            sync_models_at_startup=False,
            reduce_buffer_size=0,  # its buckets go on reducing zeros once zero_grad has set the gradients to None
        )
        self._reducer.refresh_trainable()
        self._parameters = self._reducer._trainable_params
        # For a loss.backward() that goes round the strategy.
        self._reducer._grad_hooks += [node.register_prehook(self._undo_mean) for node in self._reducer._grad_accs]
        self._arm([False] * len(self._parameters))
        for parameter in frozen_for_now:
            parameter.requires_grad_(False)

    def _arm(self, expected: list[bool]) -> None:
        """What the wrapper's forward does. Here backward does it: a step may hold several of either."""
        self._reducer._grad_to_be_reduced = expected
        self._reducer._bucket_flush_callback_set = False

    def resume_accumulating(self) -> None:
        """Call before gradients are added to, or reduced."""
        self._undo_mean()
        self._admit_newcomers()

    def _undo_mean(self, *_: Any) -> None:
        """A gradient that was reduced and not zeroed becomes the ranks' sum, since it is about to be divided again."""
        for parameter in self._reduced:
            if parameter.grad is not None:
                parameter.grad.mul_(self._collective.size)
        self._reduced = []

    def reduce_during(self, backward: Callable[[], None]) -> list[Tensor]:
        """Reduce each gradient as ``backward`` produces it. Returns the trainable parameters that got none."""
        if self._reducer is None:
            backward()
            return []
        waiting = [each.requires_grad for each in self._parameters]
        self._arm(waiting)
        backward()
        missed = [each for each, waits in zip(self._parameters, waiting, strict=True) if waits]
        if missed:
            self._arm([False] * len(waiting))
            return missed
        # What is frozen for this backward, as by toggle_optimizer, may hold a gradient from an earlier one.
        if any(not each.requires_grad for each in self._parameters):
            self.reduce(only_frozen=True)
        self._note_reduced()
        return []

    def reduce(self, *, only_frozen: bool = False) -> None:
        """Reduce the gradients that any rank has, in an order that all share."""
        if self._reducer is None:
            return
        held = [each.grad is not None and not (only_frozen and each.requires_grad) for each in self._parameters]
        anywhere = torch.tensor(held, dtype=torch.int32, device="cpu")
        self._collective.reduce_(anywhere, "max")
        expected = anywhere.bool().tolist()
        for parameter, is_expected in zip(self._parameters, expected, strict=True):
            if is_expected and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if any(expected):
            self._arm(expected)
            self._reducer.reduce()
        self._note_reduced()

    def _note_reduced(self) -> None:
        self._reduced = [each for each in self._parameters if each.grad is not None]

    def share_weights(self, optimizer: Optimizer) -> None:
        """After ``optimizer`` has stepped, send what each rank updated to the others."""
        touched = {self._shard_of.get(parameter) for parameter in parameters_of(optimizer)}
        for shard in self._shards:
            if shard in touched:
                shard.step()

    def dissolve(self) -> None:
        """Leave ordinary parameters, each with memory of its own. Does not communicate."""
        self._remove_hooks()
        for parameter in self._shard_of:
            parameter.data = parameter.data.clone()
            parameter.grad = None  # only the owner had it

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
