"""Running the user's own optimizer on DeepSpeed's partitions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rankwise.checkpoints.state import Moments, group_of, place_moments
from rankwise.collectives import Collective
from rankwise.containers import copy_to_cpu, map_tensors
from rankwise.errors import CheckpointError, ConfigurationError
from rankwise.strategies import fusion
from rankwise.strategies.deepspeed.gradients import ZeroGradients
from rankwise.strategies.deepspeed.partitions import Part, Partitions

# The entries of torch's optimizers that are one number, even for a parameter that is one number too.
_SCALARS = {"step", "eta", "mu", "mu_product"}
_ON_DISK = "on disk"


class ProxyOptimizer(Optimizer):
    """What DeepSpeed takes for the optimizer, and flattens. Its step runs the user's, on one slice a parameter.

    Given the user's optimizer itself, DeepSpeed would replace its parameters by one flat tensor a group. Those share
    a step count, and all decay whether or not they had a gradient.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        parameters: list[Tensor],
        collective: Collective,
        guard: AbstractContextManager[object],
    ) -> None:
        super().__init__(parameters, {"lr": optimizer.param_groups[0].get("lr", 0.0)})
        self.optimizer = optimizer
        self.step_options: dict[str, Any] = {}
        self.fuses = False
        self._collective, self._step_guard = collective, guard
        self._moments: dict[Tensor, Moments] = {parameter: {} for parameter in parameters}
        self._stepping = False

    def bind(self, partitions: Partitions, gradients: ZeroGradients) -> None:
        self._partitions: Partitions | None = partitions
        self._gradients: ZeroGradients | None = gradients
        self._parts, self._device = partitions.parts, partitions.blocks[0].device
        self._guard = self.optimizer.register_step_pre_hook(self._refuse_direct_step)
        self.take_over_moments()

    def holds(self, parameter: Tensor) -> bool:
        return parameter in self._moments

    def _refuse_direct_step(self, *args: Any) -> None:
        if not self._stepping:
            raise ConfigurationError(
                "optimizer.step() was called directly, but DeepSpeed holds the gradients. Call "
                "strategy.step(optimizer), or step the optimizer that self.optimizers() returns in a LightningModule."
            )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the block that DeepSpeed has just put in our group."""
        partitions, gradients, optimizer = self._partitions, self._gradients, self.optimizer
        assert partitions is not None and gradients is not None
        (flat,) = self.param_groups[0]["params"]
        block = next(index for index, each in enumerate(partitions.blocks) if each is flat)
        weights = flat.detach()
        owners = [group["params"] for group in optimizer.param_groups]
        due = [p for group in owners for p in group if p in self._parts and self._parts[p].block == block]
        due = [parameter for parameter in due if gradients.has(parameter)]
        own_gradients = [self._parts[parameter].of_block(flat.grad) for parameter in due]
        gradients.complete(due, own_gradients)
        slices, state = {}, defaultdict[Tensor, Moments](dict)
        for parameter, gradient in zip(due, own_gradients, strict=True):
            part = self._parts[parameter]
            # A rank that holds none of it steps a dummy, and so keeps the same step count and keys as the others.
            piece = slices[parameter] = part.of_block(weights) if part.size else weights.new_zeros(1)
            piece.grad = gradient if part.size else weights.new_zeros(1)
            state[piece] = self._loaded(parameter)
        for group, parameters in zip(optimizer.param_groups, owners, strict=True):
            group["params"] = [slices[parameter] for parameter in parameters if parameter in slices]
        optimizer.state, outside, self._stepping = state, optimizer.state, True
        fused = fusion.fuse(optimizer) if self.fuses else []
        try:
            with self._step_guard:
                optimizer.step(**self.step_options)
        finally:
            fusion.unfuse(fused)
            optimizer.state, self._stepping = outside, False
            for group, parameters in zip(optimizer.param_groups, owners, strict=True):
                group["params"] = parameters
        for parameter, piece in slices.items():
            self._store(parameter, state[piece])
        self.param_groups[0]["lr"] = optimizer.param_groups[0].get("lr", 0.0)  # for DeepSpeed's own reports

    # DeepSpeed swaps only flat tensors in our own state to NVMe, so there the moments are views of such.

    def _flat_state(self, part: Part) -> dict[str, Tensor] | None:
        if self._partitions is None or not part.size or not self._partitions.is_swapped(part.block):
            return None
        return self.state[self._partitions.blocks[part.block]]  # type: ignore[no-any-return]

    def _loaded(self, parameter: Tensor) -> Moments:
        part, moments = self._parts[parameter], self._moments[parameter]
        if (flat := self._flat_state(part)) is None:
            return moments
        return {key: part.of_block(flat[key]) if value is _ON_DISK else value for key, value in moments.items()}

    def _store(self, parameter: Tensor, moments: Moments) -> None:
        part = self._parts[parameter]
        if (flat := self._flat_state(part)) is not None:
            assert self._partitions is not None
            for key in [key for key, value in moments.items() if _is_sliced(value)]:
                if key not in flat:
                    flat[key] = torch.zeros_like(self._partitions.blocks[part.block])
                part.of_block(flat[key]).copy_(moments[key])
                moments[key] = _ON_DISK
        self._moments[parameter] = moments

    def _opened(self, part: Part, *, write: bool = False) -> AbstractContextManager[object]:
        return nullcontext() if self._partitions is None else self._partitions.opened(part.block, write=write)

    # State.

    def read_moments(self, parameter: Tensor) -> Moments:
        part = self._parts[parameter]

        def whole(value: Tensor) -> Tensor:
            return part.assemble(value, self._collective) if _is_sliced(value) else value

        with self._opened(part):
            return {key: map_tensors(whole, value) for key, value in self._loaded(parameter).items()}

    def write_moments(self, parameter: Tensor, moments: Moments) -> None:
        part = self._parts[parameter]

        def own_part(key: str, value: Tensor) -> Tensor:
            if value.shape == part.shape and (value.dim() or key not in _SCALARS):
                return part.of_whole(value) if part.size else value.new_ones(1)
            if value.dim():
                raise CheckpointError(
                    f"The optimizer's {key!r} has shape {tuple(value.shape)} for a parameter of shape "
                    f"{tuple(part.shape)}, so ZeRO cannot shard it. Check that it is this model's and optimizer's."
                )
            return value

        own = {key: map_tensors(partial(own_part, key), value) for key, value in moments.items()}
        like = torch.empty(0, dtype=torch.float32, device=self._device)
        with self._opened(part, write=True):
            self._store(parameter, place_moments(own, like, group_of(self.optimizer, parameter)))

    def forget_moments(self) -> None:
        self._moments = {parameter: {} for parameter in self._moments}

    def take_over_moments(self) -> None:
        """Shard the state that the user's optimizer holds whole."""
        for parameter in self._moments:
            if moments := self.optimizer.state.pop(parameter, None):
                self.write_moments(parameter, moments)

    def hand_back_moments(self, keep: Callable[[Tensor], Tensor]) -> None:
        """Collective: give the user's optimizer its whole state, in the copies that ``keep`` makes."""
        like = torch.empty(0, dtype=torch.float32, device="cpu")
        for group in self.optimizer.param_groups:
            for parameter in filter(self.holds, group["params"]):
                if moments := self.read_moments(parameter):
                    self.optimizer.state[parameter] = map_tensors(keep, place_moments(moments, like, group))
        self.forget_moments()

    def release(self, *, keep_moments: bool) -> None:
        """Forget the engine. This rank's moments can stay readable, in CPU memory."""
        self._guard.remove()
        for parameter, part in self._parts.items() if keep_moments else ():
            with self._opened(part):
                self._moments[parameter] = map_tensors(copy_to_cpu, self._loaded(parameter))
        self._device = torch.device("cpu")
        self._partitions = self._gradients = None
        self.param_groups[0]["params"] = []
        self.state.clear()


def _is_sliced(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0
