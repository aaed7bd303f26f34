"""Splitting what passes between a block's layers along the sequence.

There it is a ``DTensor``, so the block's own code either computes what it would on the whole, or raises. Norms work on
the parts. Every other layer gets the whole sequence, and those that add up the ranks' results keep only their part.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle, RowwiseParallel, SequenceParallel

from rankwise.errors import ConfigurationError
from rankwise.strategies.fsdp import policies
from rankwise.strategies.fsdp.layer_plan import Styles

_SEQUENCE = Shard(1)


def is_planned(styles: Styles) -> bool:
    """Whether the plan itself splits the sequence, as torchtitan's do."""
    layouts = ("input_layouts", "output_layouts", "desired_input_layouts", "desired_output_layouts")
    return any(_SEQUENCE in (getattr(style, name, None) or ()) for style in styles.values() for name in layouts)


class SequenceParts:
    """Finds the blocks and changes ``styles`` for them. Only ``attach`` touches the model."""

    def __init__(self, root: nn.Module, styles: Styles) -> None:
        self._root, self._styles = root, styles
        self._widths: dict[nn.Module, int] = {
            layer: layer.out_features
            for layer, style in styles.items()
            if isinstance(layer, nn.Linear) and _joins(style)
        }
        self._blocks = self._find_blocks()
        if not self._blocks:
            raise ConfigurationError(
                "sequence_parallel=True splits the sequence in blocks that hold norms and a layer with "
                f"RowwiseParallel, as a transformer's do, and {type(root).__name__} has none. Drop it, or put "
                "SequenceParallel and the layouts into FSDP(plan=...) yourself."
            )
        for block in self._blocks:
            norms = [each for each in block.children() if self._is_norm(each)]
            styles |= dict.fromkeys(norms, SequenceParallel())
            # Without norms the block's layers add their residuals themselves, and need whole results for that.
            nearby = [each for child in block.children() for each in (child, *(child.children() if norms else ()))]
            for layer in nearby:
                if isinstance(style := styles.get(layer), RowwiseParallel) and layer in self._widths:
                    styles[layer] = RowwiseParallel(
                        input_layouts=style.input_layouts[0], output_layouts=_SEQUENCE, use_local_output=False
                    )

    def _is_norm(self, layer: nn.Module) -> bool:
        if isinstance(style := self._styles.get(layer), SequenceParallel):
            return style.sequence_sharding == (_SEQUENCE,)
        return type(layer).__name__.endswith(("LayerNorm", "RMSNorm")) and not any(True for _ in layer.buffers())

    def _rows_in(self, module: nn.Module) -> list[nn.Module]:
        return [each for each in module.modules() if each in self._widths]

    def _find_blocks(self) -> list[nn.Module]:
        def is_block(module: nn.Module) -> bool:
            return bool(self._rows_in(module)) and module not in self._widths

        if repeated := [each for each in policies.repeated_blocks(self._root) if is_block(each)]:
            return repeated
        normed = [each for each in self._root.modules() if is_block(each) and any(map(self._is_norm, each.children()))]
        return [each for each in normed if not any(inner is not each and inner in normed for inner in each.modules())]

    def attach(self, mesh: DeviceMesh) -> None:
        stacks = (each for each in self._root.modules() if isinstance(each, nn.ModuleList | nn.Sequential))
        followed = {block for stack in stacks for block, after in pairwise(stack) if after in self._blocks}
        for block in self._blocks:
            block.register_forward_pre_hook(partial(_split_input, mesh), with_kwargs=True)
            if block not in followed:
                block.register_forward_hook(_join_output)
            width = self._widths[self._rows_in(block)[0]]
            for layer in (each for child in block.children() for each in policies.callable_parts(child)):
                if self._is_norm(layer):
                    layer.register_forward_pre_hook(partial(_split_input, mesh), with_kwargs=True)
                elif isinstance(layer, nn.Linear) and layer not in self._styles:
                    vars(layer)["forward"] = partial(_whole_linear, mesh, width, layer.forward)
                elif any(True for _ in layer.parameters()):
                    layer.register_forward_pre_hook(_join_inputs, with_kwargs=True)
                    is_split = any(each in self._styles for each in layer.modules())
                    if layer not in self._styles and (self._rows_in(layer) or not is_split):
                        layer.register_forward_hook(partial(_split_output, mesh, width))


def _joins(style: ParallelStyle) -> bool:
    return isinstance(style, RowwiseParallel) and style.output_layouts == (Replicate(),)


def _split(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    if isinstance(tensor, DTensor):
        return tensor
    return DTensor.from_local(tensor, mesh, [Replicate()], run_check=False).redistribute(placements=[_SEQUENCE])


def _joined(value: object) -> Any:
    return value.full_tensor() if isinstance(value, DTensor) else value


def _split_input(
    mesh: DeviceMesh, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    first = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
    if first is None or first.dim() != 3 or not first.is_floating_point():
        found = "none" if first is None else f"{first.dtype} of shape {tuple(first.shape)}"
        raise ConfigurationError(
            f"sequence_parallel=True takes the first tensor that a {type(layer).__name__} gets for (batch, sequence, "
            f"features), and that is {found}. Drop it, or put SequenceParallel into FSDP(plan=...) yourself."
        )
    part = _split(first, mesh)
    return (
        tuple(part if each is first else each for each in args),
        {name: part if each is first else each for name, each in kwargs.items()},
    )


def _join_inputs(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple(map(_joined, args)), {name: _joined(each) for name, each in kwargs.items()}


def _whole_linear(mesh: DeviceMesh, width: int, stock: Callable[[Tensor], Tensor], input: Tensor) -> Any:
    """In a block that does its attention itself, one such layer leaves the split activations, and another returns."""
    return stock(input.full_tensor()) if isinstance(input, DTensor) else _as_split(mesh, width, stock(input))


def _as_split(mesh: DeviceMesh, width: int, output: object) -> Any:
    if type(output) is tuple and output:
        return (_as_split(mesh, width, output[0]), *output[1:])
    if isinstance(output, Tensor) and output.dim() == 3 and output.shape[-1] == width:  # the residual stream
        return _split(output, mesh)
    return output


def _split_output(mesh: DeviceMesh, width: int, _: nn.Module, __: object, output: object) -> Any:
    return _as_split(mesh, width, output)


def _join_output(_: nn.Module, __: object, output: object) -> Any:
    return tuple(map(_joined, output)) if type(output) is tuple else _joined(output)
