"""Splitting layers over neighbouring ranks with torch's parallel styles, just before FSDP shards them."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from rankwise.errors import ConfigurationError, suggest
from rankwise.strategies.fsdp import layer_plan, sequence_parallel, split_dropout, vocabulary_loss
from rankwise.strategies.random_streams import drawn_apart

LayerPlan = Mapping[str, ParallelStyle | str]


@dataclass(frozen=True, kw_only=True)
class Splitting:
    """FSDP's arguments of these names."""

    tensor_parallel: int | None = None
    plan: LayerPlan | None = None
    sequence_parallel: bool = False
    loss_parallel: bool = False

    def __post_init__(self) -> None:
        for name in ("sequence_parallel", "loss_parallel"):
            if not isinstance(value := getattr(self, name), bool):
                raise ConfigurationError(f"FSDP({name}={value!r}) cannot be used. Pass True or False.")
        if self.plan is not None:
            _check_plan(self.plan)
        given = [name for name in ("plan", "sequence_parallel", "loss_parallel") if getattr(self, name)]
        if given and self.tensor_parallel is None:
            raise ConfigurationError(
                f"FSDP({given[0]}=...) has no effect alone. Say how many ranks split each layer: tensor_parallel=2."
            )


def _check_plan(plan: object) -> None:
    if not (isinstance(plan, Mapping) and plan and all(isinstance(key, str) for key in plan)):
        raise ConfigurationError(
            f"FSDP(plan={plan!r}) cannot be used. Pass a dict from module names to torch's parallel styles, such as "
            "{'blocks.*.up': ColwiseParallel(), 'blocks.*.down': RowwiseParallel()}."
        )
    for key, style in plan.items():
        if not (isinstance(style, ParallelStyle) or (isinstance(style, str) and style in layer_plan.NAMED_STYLES)):
            hint = suggest(style, layer_plan.NAMED_STYLES) if isinstance(style, str) else ""
            raise ConfigurationError(
                f"FSDP(plan=...) gives {key!r} the style {style!r}. Pass an instance of one in "
                f"torch.distributed.tensor.parallel, such as ColwiseParallel(). {hint}".strip()
            )


class SplitLayers:
    """Making it raises for a plan that cannot work, and changes nothing.

    Args:
        mesh: The ranks that split each layer.
        kept_whole: The parameters that FSDP leaves alone.
        is_further: The strategy holds another model, for which the plan may have been written.
    """

    def __init__(
        self,
        root: nn.Module,
        splitting: Splitting,
        mesh: DeviceMesh,
        device: torch.device,
        *,
        kept_whole: Collection[Tensor],
        is_further: bool,
    ) -> None:
        self._root, self._mesh, self._device = root, mesh, device
        self._names = names = {layer: name or type(root).__name__ for name, layer in root.named_modules()}
        if splitting.plan is None:
            self._planned = layer_plan.from_models(root, names)
        else:
            self._planned = layer_plan.from_plan(root, splitting.plan, must_match=not is_further)
            layer_plan.warn_of_fused_layers(root, self._planned, names)
        if not (self._planned or is_further):
            raise ConfigurationError(
                f"tensor_parallel={mesh.size()} needs to know which layers to split, and {type(root).__name__} holds "
                "no Hugging Face model with a usable tp_plan. Pass FSDP(plan={'blocks.*.up': ColwiseParallel(), ...}). "
                "For a model that splits itself, use rankwise.strategies.ModelParallel."
            )
        layer_plan.check(root, self._planned, names, mesh.size())
        self._styles = styles = layer_plan.with_adapters(self._planned, names)
        self._sequences = None
        if styles and splitting.sequence_parallel and not sequence_parallel.is_planned(styles):
            self._sequences = sequence_parallel.SequenceParts(root, styles)
        self._with_loss = vocabulary_loss.split_logits(root, styles) if styles and splitting.loss_parallel else []
        self._refuse_whole(root, set(kept_whole))

    def _refuse_whole(self, unit: nn.Module, kept_whole: Collection[Tensor]) -> None:
        for layer in unit.modules():
            if layer in self._styles and any(each in kept_whole for each in layer.parameters(recurse=False)):
                raise ConfigurationError(
                    f"tensor_parallel splits {self._names[layer]}, which FSDP keeps whole, because it is among "
                    "ignored_modules, is sparse, or trains in another dtype than the rest of its block. Change that, "
                    "or leave it out of FSDP(plan=...)."
                )

    def attach(self) -> None:
        """Add what must run again when a block is recomputed."""
        if self._sequences is not None:
            self._sequences.attach(self._mesh)
        apart = partial(drawn_apart, f"part {self._mesh.get_local_rank()}", self._device)
        split_dropout.attach(self._root, self._planned, apart)
        for model in self._with_loss:
            vocabulary_loss.attach(model)

    def split(self, unit: nn.Module, kept_whole: Collection[Tensor]) -> None:
        """Split the layers of ``unit`` that are still whole. Each rank keeps its part of the values that it has."""
        self._refuse_whole(unit, kept_whole)
        parts: dict[Tensor, Tensor] = {}
        for layer in [each for each in unit.modules() if each in self._styles]:
            places = [(owner, *each) for owner in layer.modules() for each in owner.named_parameters(recurse=False)]
            parallelize_module(layer, self._mesh, copy.copy(self._styles.pop(layer)), src_data_rank=None)
            layer.register_forward_hook(_finished)
            for owner, name, original in places:  # torch's styles untie weights, and some unfreeze them
                if (part := getattr(owner, name)) is not original:
                    setattr(owner, name, parts.setdefault(original, part.requires_grad_(original.requires_grad)))


def _finished(_: nn.Module, __: object, output: object) -> object:
    """So that predictions are ordinary tensors."""
    return output.wait() if isinstance(output, AsyncCollectiveTensor) and not output.requires_grad else output
