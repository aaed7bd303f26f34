"""Sharding a module in place, and making it an ordinary one again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from rankwise.checkpoints.state import TrainingState
from rankwise.collectives import Collective
from rankwise.collectives.shared_shards import SharedAllGather, SharedReduceScatter, shared_memory_of
from rankwise.containers import copy_to_cpu, map_tensors
from rankwise.strategies import replicas
from rankwise.strategies.fsdp import parameters
from rankwise.strategies.fsdp.compat import ModuleChanges
from rankwise.strategies.fsdp.module_guards import ModuleGuards
from rankwise.strategies.fsdp.root import Passes, Root, without_views
from rankwise.strategies.fsdp.shards import whole
from rankwise.strategies.fsdp.tensor_parallel import SplitLayers
from rankwise.strategies.mapped_weights import weights_on_cpu
from rankwise.strategies.parameter_classes import restore_classes
from rankwise.strategies.placement import move_all_but_parameters
from rankwise.strategies.redirect import intercept


class ShardedModel:
    """Shards unit by unit, so that the device never holds the whole model.

    Args:
        units: The submodules that are gathered on their own.
        recomputed: The submodules whose activations are recomputed in backward.
        replicated: The parameters that stay whole on every rank.
        materialise: Gives a module's own meta tensors their values.
        unit_options: Arguments of ``fully_shard``.
        reshard_root: Free the root's parameters after forward too, though backward needs them first.
        split_layers: What tensor parallelism splits first.
    """

    def __init__(
        self,
        module: nn.Module,
        collective: Collective,
        *,
        units: Collection[nn.Module],
        recomputed: Collection[nn.Module],
        replicated: Sequence[nn.Parameter],
        materialise: Callable[[nn.Module], None],
        unit_options: dict[str, Any],
        reshard_root: bool,
        split_layers: SplitLayers | None = None,
    ) -> None:
        self._split_layers = split_layers
        self._module, self._collective, self._replicated = module, collective, set(replicated)
        self._places = [
            (owner, name, parameter)
            for owner in module.modules()
            for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
        ]
        self.around_generate: Callable[[], AbstractContextManager[None]] = nullcontext
        self._shown: list[set[nn.Module]] = []
        self._changes = ModuleChanges()
        move_all_but_parameters(module, collective.device)
        root = Root(module)
        with self._changes.recording(root):
            if split_layers is not None:
                split_layers.attach()
            for layer in recomputed:  # in place of torch's wrapper module, which would rename the parameters
                vars(layer)["forward"] = partial(_recomputed, layer.forward)
            for layer in _children_first(module, set()):
                materialise(layer)
                if layer in units:
                    self._shard(layer, unit_options)
            self._shard(root, unit_options | {"reshard_after_forward": reshard_root})
            self.guards = ModuleGuards(module)
            self.passes = Passes(root)
            for layer in module.modules():
                if callable(getattr(type(layer), "generate", None)) and _has_shards(layer):
                    vars(layer)["generate"] = MethodType(self._as_one_pass(layer.generate), layer)
        replicas.broadcast_tensors(collective, list(module.buffers()))
        self._shards: dict[Tensor, Tensor] = {original: getattr(owner, name) for owner, name, original in self._places}
        self.replicated = [each for each in module.parameters() if each in self._replicated]
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
        self._link_parameters()

    def _link_parameters(self) -> None:
        originals = {shard: original for original, shard in self._shards.items()}
        for group in self.passes.groups:
            for each in group.fsdp_params:
                parameters.share_extras(originals[each.sharded_param], each.sharded_param, each.unsharded_param)
            intercept(group, "_to_sharded", self._leaving_shown)
            intercept(group, "_to_unsharded", self._leaving_shown)
        parameters.redirect_originals(
            {original: (owner, name) for owner, name, original in self._places if original not in self._replicated}
        )

    def _as_one_pass(self, generate: Any) -> Callable[..., Any]:
        def together(*args: Any, **kwargs: Any) -> Any:
            with self.around_generate():
                return generate(*args, **kwargs)

        return wraps(getattr(generate, "__func__", generate))(
            lambda _, /, *args, **kwargs: self.passes.run(together, *args, **kwargs)
        )

    @contextmanager
    def ordinary(self, module: nn.Module) -> Iterator[None]:
        """Inside, FSDP takes no notice of ``module``, and leaves the parameters that it is given in their places."""
        with self._changes.suspended(module.modules()):
            self._shown.append(set(module.modules()))
            try:
                yield
            finally:
                self._shown.pop()

    def _leaving_shown(self, swap: Callable[[], None]) -> None:
        """The root unit may hold parameters of a module that is shown whole, and of another that is being called."""
        if not self._shown:
            swap()
            return
        shown = {self._shards[each] for owner, _, each in self._places if any(owner in one for one in self._shown)}
        kept = [
            (owner, name, owner._parameters[name]) for owner, name, each in self._places if self._shards[each] in shown
        ]
        swap()
        for owner, name, value in kept:
            owner._parameters[name] = value

    def _shard(self, unit: nn.Module, options: dict[str, Any]) -> None:
        originals = [parameter for parameter in unit.parameters() if not isinstance(parameter, DTensor)]
        for parameter in originals:
            parameter.data = parameter.data.to(self._collective.device).contiguous()
        replicas.broadcast_tensors(self._collective, originals)
        self._replicated.update(_of_rarer_dtypes([each for each in originals if each not in self._replicated]))
        if self._split_layers is not None:
            self._split_layers.split(unit, self._replicated)
        unit.register_forward_hook(lambda _module, _args, output: without_views(output))
        sharded: Any = fully_shard(unit, ignored_params=self._replicated, **options)
        if (shared := shared_memory_of(self._collective)) and options["mesh"].shape == (self._collective.size,):
            sharded.set_custom_all_gather(SharedAllGather(shared, dist.all_gather_into_tensor))
            sharded.set_custom_reduce_scatter(SharedReduceScatter(shared, dist.reduce_scatter_tensor))
        for parameter in originals:
            if parameter not in self._replicated:
                parameter.data = torch.empty(0, dtype=parameter.dtype, device="cpu")
                vars(parameter).pop("_fsdp_orig_uid", None)

    def adopt(self, optimizer: Optimizer, state: TrainingState) -> None:
        """Point an optimizer that was built on the whole parameters, in ``__init__`` say, at their shards."""
        for group in optimizer.param_groups:
            for index, original in enumerate(group["params"]):
                shard = self._shards.get(original, original)
                group["params"][index] = shard
                is_placed = shard is original and isinstance(shard, DTensor)
                if not is_placed and (moments := optimizer.state.pop(original, None)):
                    state.write_moments(optimizer, shard, map_tensors(whole, moments))

    def restore(self, optimizers: Sequence[Optimizer]) -> None:
        """Collective: put the user's own parameters back, whole and mapped from files, in module and optimizers.

        The moments stay sharded, on the CPU.
        """
        self.passes.reshard()
        restore_classes(self._shards)
        originals = {shard: original for original, shard in self._shards.items()}
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for index, shard in enumerate(group["params"]):
                    group["params"][index] = original = originals.get(shard, shard)
                    if moments := optimizer.state.pop(shard, None):
                        optimizer.state[original] = map_tensors(Tensor.cpu, moments)
        with weights_on_cpu(self._collective) as keep:
            for original, shard in self._shards.items():
                original.data = keep(whole(shard)) if isinstance(shard, DTensor) else copy_to_cpu(shard)
                original.requires_grad_(shard.requires_grad)
                original.grad = None
                parameters.take_back_extras(original, shard)
        for owner, name, original in self._places:
            setattr(owner, name, original)
        self._changes.undo()
        self._module.cpu()


def _has_shards(module: nn.Module) -> bool:
    return any(isinstance(each, DTensor) for each in module.parameters())


def _of_rarer_dtypes(candidates: Sequence[nn.Parameter]) -> list[nn.Parameter]:
    """A unit trains in one dtype. float32 adapters may stand beside a bfloat16 head."""
    sizes: Counter[torch.dtype] = Counter()
    for each in candidates:
        sizes[each.dtype] += each.numel() * each.requires_grad
    return [each for each in candidates if each.requires_grad and each.dtype is not sizes.most_common(1)[0][0]]


def _children_first(module: nn.Module, seen: set[nn.Module]) -> list[nn.Module]:
    if module in seen:
        return []
    seen.add(module)
    return [*(each for child in module.children() for each in _children_first(child, seen)), module]


def _recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    count, names = len(args), list(kwargs)

    def run(*values: Any) -> Any:
        return forward(*values[:count], **dict(zip(names, values[count:], strict=True)))

    # torch replays the generators of the devices that it finds in positional arguments only.
    return checkpoint(run, *args, *kwargs.values(), use_reentrant=False)
