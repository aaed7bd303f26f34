"""Reading and writing weights and optimizer state in the layout of one plain process."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.checkpoints.checksums import checksums, has_plain_values
from rankwise.checkpoints.scratch import Scratch
from rankwise.containers import copy_to_cpu, map_tensors
from rankwise.errors import ConfigurationError

_BYTES_WITH_ADAM = 12

Moments = dict[str, Any]
"""One parameter's entry in ``optimizer.state``, such as ``{"step": ..., "exp_avg": ..., "exp_avg_sq": ...}``."""


class TrainingState:
    """The state of a model that every rank holds whole.

    The per-parameter methods let a caller stream the state without ever holding all of it. For a partitioned model
    every method is collective, so callers use them on all ranks, in the same order.
    """

    gathers_gradients_on_read = False
    """True where the first read of a ``parameter.grad`` after backward is collective, and fetches them all."""

    def __init__(self, module: nn.Module, optimizers: Sequence[Optimizer] = ()) -> None:
        self.module = module
        self.optimizers = list(optimizers)

    def shape(self, parameter: Tensor) -> torch.Size:
        """The shape of the whole parameter. Never communicates."""
        return parameter.shape

    def dtype(self, parameter: Tensor) -> torch.dtype:
        """The parameter's dtype as the user made it, whatever the engine computes with. Never communicates."""
        return parameter.dtype

    def checkpoint_bytes(self) -> int:
        """About what a checkpoint takes, if the optimizer is like Adam. Never communicates."""
        return sum(
            self.shape(each).numel() * (_BYTES_WITH_ADAM if each.requires_grad else each.element_size())
            for each in self.module.parameters()
        )

    def groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        """The user's parameter groups: today's options, and the module's parameters under "params"."""
        return [dict(group) for group in optimizer.param_groups]

    def write_group_options(self, optimizer: Optimizer, options: Sequence[Mapping[str, Any]]) -> None:
        """Set the learning rate and other options of each of the user's groups."""
        for group, saved in zip(optimizer.param_groups, options, strict=True):
            group.update({key: value for key, value in saved.items() if key != "params"})

    def read_weight(self, parameter: Tensor) -> Tensor:
        """The whole parameter, on every rank: the master copy, where the engine keeps one."""
        return parameter.detach()

    def held_weight(self, parameter: Tensor) -> Tensor | None:
        """This rank's part of what the model computes with, or None if that is not in memory. Never communicates."""
        return parameter.detach()

    def is_replicated(self, parameter: Tensor) -> bool:
        """Whether ``parameter`` itself holds the whole values, as it does on the other ranks. Never communicates."""
        return has_plain_values(parameter)

    def replicated_weights(self) -> dict[str, Tensor]:
        """By name, the parameters and other optimized tensors that all ranks must hold alike. Never communicates."""
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.module.named_parameters()}
        for number, optimizer in enumerate(self.optimizers):
            for index, tensor in enumerate(each for group in self.groups(optimizer) for each in group["params"]):
                names.setdefault(tensor, f"tensor {index} of optimizer {number}")
        return {name: tensor for tensor, name in names.items() if self.is_replicated(tensor)}

    def write_weight(self, parameter: Tensor, value: Tensor) -> None:
        """Set the parameter, and any master copy, from the whole value that every rank passes."""
        parameter.detach().copy_(value)

    def whole_weights(self, module: nn.Module, device: torch.device) -> AbstractContextManager[None]:
        """Inside, the parameters of ``module``, the model or a part of it, are ordinary tensors whose edits last.

        Copies that have to be gathered go to ``device``. All ranks leave with the same edits.
        """
        return nullcontext()

    def read_gradient(self, parameter: Tensor) -> Tensor | None:
        """The whole synchronised, unscaled gradient, on every rank, between backward and the step."""
        return parameter.grad

    def write_gradient(self, parameter: Tensor, value: Tensor | None) -> None:
        """Set this rank's part of the gradient from the whole one. Never communicates."""
        parameter.grad = value

    def read_moments(self, optimizer: Optimizer, parameter: Tensor) -> Moments:
        """The parameter's whole optimizer state, on every rank. Empty before its first step."""
        return dict(optimizer.state.get(parameter, {}))

    def write_moments(self, optimizer: Optimizer, parameter: Tensor, moments: Moments) -> None:
        """Set the parameter's optimizer state from the whole values that every rank passes."""
        optimizer.state[parameter] = place_moments(moments, parameter, group_of(optimizer, parameter))

    def entries(self) -> dict[str, Any]:
        """The module's state dict with the live parameters as values. Tied parameters appear under each name."""
        try:
            return dict(self.module.state_dict(keep_vars=True))
        except TypeError:  # an override of state_dict that takes no arguments
            parameters = dict(self.module.named_parameters(remove_duplicate=False))
            return {name: parameters.get(name, value) for name, value in self.module.state_dict().items()}

    def weights(self, *, keep: bool = True) -> dict[str, Any]:
        """The module's whole state dict. A rank that passes ``keep=False`` takes part, but may get no values."""
        return self.module.state_dict()

    def load_weights(self, weights: Mapping[str, Any], *, strict: bool = True) -> None:
        self.module.load_state_dict(weights, strict=strict)

    def optimizer_state(self, optimizer: Optimizer, *, keep: bool = True) -> dict[str, Any]:
        """What ``optimizer.state_dict()`` gives in one process. ``keep`` is as for ``weights``."""
        if hasattr(optimizer, "consolidate_state_dict"):  # torch's ZeroRedundancyOptimizer, made by the user
            optimizer.consolidate_state_dict()
            return optimizer.state_dict() if keep else {}
        return optimizer.state_dict()

    def load_optimizer_state(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
        optimizer.load_state_dict(dict(saved))


class PartitionedState(TrainingState):
    """Assembles whole state from the per-parameter methods, which an engine that partitions it overrides."""

    whole_copies: Collection[Tensor] = frozenset()
    """The ordinary parameters that stand in the modules for the engine's, inside ``whole_weights``."""

    def is_replicated(self, parameter: Tensor) -> bool:
        if not super().is_replicated(parameter) or parameter.shape != self.shape(parameter):
            return False
        held = self.held_weight(parameter)
        return held is not None and held.data_ptr() == parameter.data_ptr()

    def before_whole_weights(self) -> None:
        """Put the parameters that ``read_weight`` takes back in the modules, if a forward pass left others there."""

    def ordinary_modules(self, module: nn.Module) -> AbstractContextManager[None]:
        """Around the body of ``whole_weights``: ``module`` can be copied and called, and the engine takes no notice.

        An engine that hooks modules, or changes their classes, takes that back here. It may be entered again inside.
        """
        return nullcontext()

    def whole_copy(self, parameter: Tensor, device: torch.device) -> nn.Parameter:
        """Collective: an ordinary parameter with memory of its own."""
        return nn.Parameter(self.read_weight(parameter).to(device, copy=True), parameter.requires_grad)

    @contextmanager
    def whole_weights(self, module: nn.Module, device: torch.device) -> Iterator[None]:
        outer = self.whole_copies
        with torch.inference_mode(False), torch.no_grad():  # or what a validation hook reads could never be trained
            self.before_whole_weights()
            own = set(self.module.parameters()).difference(outer)
            copies: dict[Tensor, Tensor] = {
                each: self.whole_copy(each, device) for each in module.parameters() if each in own
            }
        places = [
            (f"{prefix}.{name}".lstrip("."), layer, name, parameter)
            for prefix, layer in self.module.named_modules()
            for name, parameter in layer._parameters.items()
            if parameter is not None and parameter in copies
        ]
        for copy in copies.values():
            if copy.requires_grad:
                copy.register_post_accumulate_grad_hook(_refuse_gradient)
        before = dict(zip(copies, checksums(copies.values()), strict=True))
        with self.ordinary_modules(module):
            self.whole_copies = {*outer, *copies.values()}
            for _, layer, name, parameter in places:
                layer._parameters[name] = copies[parameter]
            try:
                yield
                left = [(path, parameter, layer._parameters.get(name)) for path, layer, name, parameter in places]
            finally:
                self.whole_copies = outer
                for _, layer, name, parameter in places:
                    layer._parameters[name] = parameter
        with torch.inference_mode(False), torch.no_grad():
            self._keep_edits(left, copies, before)

    def _keep_edits(
        self, left: Sequence[tuple[str, Tensor, Tensor | None]], copies: dict[Tensor, Tensor], before: dict[Tensor, int]
    ) -> None:
        values = dict(copies)
        for path, parameter, value in left:
            if value is None or value.shape != self.shape(parameter):
                raise ConfigurationError(
                    f"{path} was removed or resized inside whole_weights(), but the engine has partitioned it in its "
                    f"shape {tuple(self.shape(parameter))}. Change the model's structure before training starts."
                )
            if value is not copies[parameter]:  # as load_state_dict(assign=True) leaves it
                values[parameter] = value
        for (parameter, value), checksum in zip(values.items(), checksums(values.values()), strict=True):
            if checksum != before[parameter]:
                self.write_weight(parameter, value.detach())
            if value.requires_grad != parameter.requires_grad:
                parameter.requires_grad_(value.requires_grad)

    def weights(self, *, keep: bool = True) -> dict[str, Any]:
        entries = self.entries()
        parameters = {id(parameter) for parameter in self.module.parameters()}
        gathered: dict[int, Tensor] = {}
        weights = {}
        with Scratch(leaving=self.checkpoint_bytes()) as scratch:
            for name, value in entries.items():
                if id(value) in parameters and id(value) not in gathered:
                    gathered[id(value)] = (scratch.copy if keep else _withheld)(self.read_weight(value))
                weights[name] = gathered[id(value)] if id(value) in parameters else map_tensors(copy_to_cpu, value)
        return weights

    def load_weights(self, weights: Mapping[str, Any], *, strict: bool = True) -> None:
        entries = self.entries()
        ids = {id(parameter) for parameter in self.module.parameters()}
        parameters = {name: value for name, value in entries.items() if id(value) in ids}
        problems = [
            f"size mismatch for {name}: {tuple(weights[name].shape)} given, {tuple(self.shape(value))} in the model"
            for name, value in parameters.items()
            if name in weights and weights[name].shape != self.shape(value)
        ]
        if any(hasattr(value, "is_withheld") for value in weights.values()):
            raise ConfigurationError(
                "These weights were gathered for a checkpoint, and only rank 0 has their values. To keep weights on "
                "every rank, take state_dict() inside `with strategy.whole_weights():`."
            )
        if strict:
            problems += [f"missing key {name!r}" for name in entries if name not in weights]
            problems += [f"unexpected key {name!r}" for name in weights if name not in entries]
        if problems:
            raise RuntimeError(f"The weights do not fit {type(self.module).__name__}: {'; '.join(problems)}.")
        for name, parameter in parameters.items():
            if name in weights:
                self.write_weight(parameter, weights[name])
        others = {name: value for name, value in weights.items() if name not in parameters}
        self.module.load_state_dict(others, strict=False)

    def optimizer_state(self, optimizer: Optimizer, *, keep: bool = True) -> dict[str, Any]:
        with Scratch(leaving=self.checkpoint_bytes()) as scratch:
            return self.gather_optimizer_state(optimizer, partial(map_tensors, scratch.copy) if keep else None)

    def gather_optimizer_state(
        self, optimizer: Optimizer, place: Callable[[Moments], Moments] | None
    ) -> dict[str, Any]:
        """Each parameter's moments go through ``place`` as they arrive. Without it, they are dropped."""
        state, groups, index = {}, [], 0
        for group in self.groups(optimizer):
            groups.append(group | {"params": list(range(index, index + len(group["params"])))})
            for parameter in group["params"]:
                if (moments := self.read_moments(optimizer, parameter)) and place is not None:
                    state[index] = place(moments)
                index += 1
        return {"state": state, "param_groups": groups}

    def load_optimizer_state(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
        groups = self.groups(optimizer)
        sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved["param_groups"]))
        if sizes != saved_sizes:
            raise ValueError(f"The saved optimizer has parameter groups of sizes {saved_sizes}, and this one {sizes}.")
        self.write_group_options(optimizer, saved["param_groups"])
        for group, saved_group in zip(groups, saved["param_groups"], strict=True):
            for parameter, index in zip(group["params"], saved_group["params"], strict=True):
                if index in saved["state"]:
                    self.write_moments(optimizer, parameter, saved["state"][index])
                else:  # as load_state_dict does: it had none when it was saved, so it starts afresh
                    optimizer.state.pop(parameter, None)


def _withheld(whole: Tensor) -> Tensor:
    """What the ranks that write no checkpoint get for a weight: their hooks look entries up too. It takes no memory."""
    zeros = torch.zeros((), dtype=whole.dtype, device="cpu").expand(whole.shape)
    vars(zeros)["is_withheld"] = True
    return zeros


def _refuse_gradient(copy: Tensor) -> None:
    raise ConfigurationError(
        "A loss was computed from the copies that whole_weights() shows, whose gradients no optimizer gets. "
        "Compute the loss outside that block, or use torch.no_grad() inside it."
    )


def group_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    return next(group for group in optimizer.param_groups if any(parameter is each for each in group["params"]))


def place_moments(moments: Moments, like: Tensor, group: Mapping[str, Any]) -> Moments:
    """Copies of ``moments`` with the device and dtype that ``Optimizer.load_state_dict`` would give them."""

    def place(key: str, value: Tensor) -> Tensor:
        if key != "step":
            return value.to(like.device, like.dtype if like.is_floating_point() else None, copy=True)
        on_device = group.get("fused") or group.get("capturable")
        return value.to(like.device, torch.float32, copy=True) if on_device else value.to("cpu", copy=True)

    return {key: map_tensors(partial(place, key), value) for key, value in moments.items()}
