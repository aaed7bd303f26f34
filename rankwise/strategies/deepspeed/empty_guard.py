"""An error for code that computes with a stage-3 parameter while it is an empty tensor.

DeepSpeed gathers a parameter that a step reaches as an attribute, but not one that a hook does, or that
``parameters()`` yields. A norm of that is zero, and a moving average of it does nothing. Only parameters that the
user's code has reached in those ways are watched, so other training pays nothing for each operation.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from rankwise.errors import ConfigurationError
from rankwise.strategies.deepspeed.building import DISPATCHING, is_whole, operands
from rankwise.strategies.parameter_classes import ClassSwap
from rankwise.strategies.stand_ins import USE_WHOLE_WEIGHTS, stand_in

_KNOW_OF_SHARDS = ("deepspeed.", "rankwise.", "lightning.", "pytorch_lightning.", "torch.nn.modules.", "torch._dynamo.")
_LISTING = {"<lambda>", "_named_members", "named_parameters", "parameters", "__getattr__", "get_parameter"}
_VIEWS = {"data", "T", "mT", "H", "mH", "real"}
_NEED_NO_VALUES = (
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "get_device", "data_ptr"),
    *("is_", "new_", "register_", "requires_grad_", "storage", "untyped_storage"),
    *("__len__", "__hash__", "__repr__", "__format__", "__dir__", "__delete__"),
)


def install(module: nn.Module) -> None:
    """Until ``ModuleChanges.undo``, which replaces these dictionaries."""
    kind: Any = type(module._parameters)
    guard = ClassSwap(__torch_function__=classmethod(_refuse_if_empty))

    def items(parameters: dict[str, nn.Parameter | None]) -> Any:
        if not torch.compiler.is_compiling() and _caller_is_user():
            # A subclass with a dispatch of its own keeps it.
            guard.apply(each for each in parameters.values() if each is not None and _has_plain_dispatch(each))
        return kind.items(parameters)

    def get(parameters: dict[str, nn.Parameter | None], name: str) -> Any:
        parameter = kind.__getitem__(parameters, name)
        if torch.compiler.is_compiling() or is_whole(parameter) or torch._C._current_graph_task_id() != -1:
            return parameter
        guard.apply([parameter] if _has_plain_dispatch(parameter) else [])
        return parameter

    def reduce(parameters: Any, protocol: int) -> Any:
        for parameter in parameters._parent_module.parameters():
            raise ConfigurationError(
                f"The module that holds {parameter.ds_name} cannot be copied or pickled, because ZeRO stage 3 has "
                f"sharded it. {USE_WHOLE_WEIGHTS} Or make the copy in __init__ or configure_model."
            )
        return dict, ()

    # Compiled by itself, dynamo turns `kind.items(parameters)` into a call of this very function.
    for function in (items, get, _caller_is_user):
        torch._dynamo.eval_frame.skip_code(function.__code__)
    listing = type(
        kind.__name__, (kind,), {"items": items, "__getitem__": get, "__reduce_ex__": reduce, "__slots__": ()}
    )
    for layer in module.modules():  # DeepSpeed makes these dictionaries, and parameters() has no hook
        layer._parameters.__class__ = listing


def _has_plain_dispatch(parameter: nn.Parameter) -> bool:
    return type(parameter).__torch_function__ is nn.Parameter.__torch_function__


def _refuse_if_empty(
    kind: type,
    func: Callable[..., Any],
    types: Sequence[type],
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    kwargs = kwargs or {}
    name = getattr(func, "__name__", "")
    is_assignment = name == "__set__"
    if name == "__get__" or is_assignment:
        name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        used = args if name in _VIEWS else ()
    elif name in ("to", "type_as"):
        used = args[:1]
    else:
        used = () if name.startswith(_NEED_NO_VALUES) else (*args, *kwargs.values())
    empty = [each for each in operands(used) if not is_whole(each)]
    if empty and _caller_is_user():
        problem = (
            f"The values of {empty[0].ds_name}, of shape {tuple(empty[0].ds_shape)}, were used where ZeRO stage 3 has "
            "it sharded to an empty tensor. For a loss, reach it as an attribute inside the step, as in layer.weight, "
            "or use the optimizer's weight_decay. strategy='deepspeed_stage_2' keeps parameters whole."
        )
        if name in ("data", "detach") and not is_assignment:  # on_save_checkpoint may be about to store it
            return stand_in(empty[0], empty[0].ds_shape, problem)
        raise ConfigurationError(f"{problem} {USE_WHOLE_WEIGHTS}")
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def _caller_is_user() -> bool:
    frame: Any = sys._getframe(2)
    while True:
        source = str(frame.f_globals.get("__name__"))
        if source not in DISPATCHING and not (source == nn.Module.__module__ and frame.f_code.co_name in _LISTING):
            return not source.startswith(_KNOW_OF_SHARDS)
        frame = frame.f_back
