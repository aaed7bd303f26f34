"""Building a model whose weights wait in files until an engine shards them.

``from_pretrained`` maps safetensors files by itself. It makes copies where it converts a dtype or joins tensors, and so
do ``module.to(dtype)`` and ``copy.deepcopy``. Nothing here communicates, so a rank may load before the others.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from rankwise.checkpoints.scratch import Scratch, is_mapped, is_worth_a_file

_LOAD_IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"
_CONVERSIONS = (Tensor.to, Tensor.type, Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16)


def is_pretrained(parameter: Tensor) -> bool:
    """Whether ``from_pretrained`` has loaded it."""
    return bool(vars(parameter).get("_is_hf_initialized"))


def is_viewed(tensor: Tensor) -> bool:
    """Whether another tensor, such as a ``state_dict`` entry, shares its memory."""
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


@contextmanager
def weights_in_files(*, new_ones_too: bool = False) -> Iterator[None]:
    """Pretrained weights and their copies take no memory of the rank's own. Nor, if asked, do new layers' weights."""

    def place(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        replaced = module._parameters.get(name)
        if is_pretrained(parameter) and replaced is not None and replaced.is_meta:
            if _is_in_memory(parameter):
                parameter.data = scratch.common_copy(parameter)
        elif new_ones_too and _is_in_memory(parameter) and not is_viewed(parameter):
            parameter.data = scratch.copy(parameter, writable=True)  # it has yet to be initialised

    with ExitStack() as undo:
        scratch = undo.enter_context(Scratch())
        if _LOAD_IN_TURN not in os.environ:  # or transformers' threads convert all weights before we see the first
            os.environ[_LOAD_IN_TURN] = "1"
            undo.callback(os.environ.pop, _LOAD_IN_TURN, None)
        undo.enter_context(register_module_parameter_registration_hook(place))
        undo.enter_context(_CopiesInFiles(scratch, clones_are_edited=new_ones_too))
        yield


def take_into_memory(module: nn.Module) -> None:
    """Before a broadcast into its own weights: edited pages of a file stay in memory while any of it is mapped."""
    for parameter in module.parameters(recurse=False):
        if is_mapped(parameter):
            parameter.data = parameter.data.clone()


class _CopiesInFiles(TorchFunctionMode):
    def __init__(self, scratch: Scratch, *, clones_are_edited: bool) -> None:
        super().__init__()
        self._scratch, self._clones_are_edited = scratch, clones_are_edited

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_copy = func is Tensor.clone or (func in _CONVERSIONS and isinstance(args[0], nn.Parameter))
        if not (is_copy and _is_in_memory(result) and is_mapped(args[0])) or result.requires_grad:
            return result
        if func is Tensor.clone and self._clones_are_edited:  # as nn.Transformer initialises its copied layers
            return self._scratch.copy(result, writable=True)
        return self._scratch.common_copy(result)


def _is_in_memory(tensor: Tensor) -> bool:
    return is_worth_a_file(tensor) and tensor.is_cpu and tensor.is_contiguous() and not is_mapped(tensor)
