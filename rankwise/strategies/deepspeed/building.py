"""Building a model in shards, without changing what its constructor means.

Under a bare ``zero.Init`` a layer's weights are empty as soon as the layer exists. A parent's ``nn.init.normal_`` then
silently does nothing, ``deepcopy`` copies nothing, and every weight has one dimension.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rankwise.strategies.deepspeed.config_file import Config
from rankwise.strategies.mapped_building import is_viewed

DISPATCHING = ("torch.overrides", "torch._tensor", "torch.utils._device")
_COMMUNICATING = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")
_PLACE_QUERIES = {"device", "is_cpu", "is_cuda", "get_device"}
_KEPT_WHOLE = 2
_SIZE_QUERIES = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "nbytes"}
_NEED_NO_VALUES = {
    *("dtype", "layout", "requires_grad", "requires_grad_", "grad", "grad_fn", "retains_grad"),
    *("element_size", "register_hook", "register_post_accumulate_grad_hook", "__hash__"),
}


class Sharded(nn.Parameter):
    """For annotations only: what ``zero.Init`` and we set on a parameter, which keeps its own class."""

    ds_name: str
    ds_shape: torch.Size
    ds_persist: bool
    ds_built_on: torch.device
    ds_status: Any
    ds_tensor: Any
    ds_secondary_tensor: Tensor | None
    all_gather: Callable[..., object]
    partition: Callable[..., None]


def is_sharded(parameter: object) -> TypeGuard[Sharded]:
    return isinstance(parameter, nn.Parameter) and "ds_id" in vars(parameter)


def is_whole(parameter: object) -> bool:
    return not is_sharded(parameter) or parameter.ds_status.name == "AVAILABLE"


def whole_shape(parameter: Tensor) -> torch.Size:
    return torch.Size(parameter.ds_shape if is_sharded(parameter) else parameter.shape)


def operands(arguments: tuple[Any, ...]) -> list[Any]:
    return [item for value in arguments for item in (value if isinstance(value, list | tuple) else (value,))]


def make_sharder(deepspeed: ModuleType, config: Config) -> Any:
    """A ``zero.Init``."""
    offload = config["zero_optimization"].get("offload_param") or {}
    # No overrides: weights are drawn on the device, and in the dtype, that one process would use.
    sharder = deepspeed.zero.Init(config_dict_or_path=config, remote_device=offload.get("device"), tensor_overrides=[])
    shard_layer = sharder._post_init_method

    def shard_if_it_has_values(layer: nn.Module) -> None:
        # from_pretrained builds on the meta device, and loads afterwards.
        if not any(nn.parameter.is_lazy(weight) or weight.is_meta for weight in layer.parameters(recurse=False)):
            for weight in layer.parameters(recurse=False):
                vars(weight).setdefault("ds_built_on", weight.device)
            shard_layer(layer)

    sharder._post_init_method = shard_if_it_has_values
    return sharder


class DefaultDevice(TorchFunctionMode):
    """``with device:``, except that ``from_pretrained`` does not see it, and so loads the whole model on the CPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in torch.utils._device._device_constructors() and kwargs.get("device") is None:
            is_probe = func is torch.tensor and len(args) == 1 and isinstance(args[0], list) and not args[0]
            kwargs = kwargs if is_probe else kwargs | {"device": self._device}
        return func(*args, **kwargs)


@contextmanager
def as_if_whole(device: torch.device) -> Iterator[None]:
    """Sharded parameters report their whole shape, and are gathered to where they were built when code touches them.

    ``device`` is where DeepSpeed and the collectives need them.
    """
    mode = _GatherOnTouch(device)
    with mode:
        yield
    for parameter in mode.gathered.values():
        _put_back(parameter, device)


class _GatherOnTouch(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.gathered: dict[int, Sharded] = {}
        """The least recently touched comes first."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        touched = list(filter(is_sharded, operands((*args, *kwargs.values()))))
        if not touched:
            return func(*args, **kwargs)
        is_property = func.__name__ in ("__get__", "__set__")
        name = func.__self__.__name__ if is_property else func.__name__  # type: ignore[attr-defined]
        assigns = (name, func.__name__) == ("data", "__set__")
        if _caller_is_deepspeed():
            for parameter in filter(is_whole, touched):
                _move(parameter, self._device)
            if assigns and id(args[0]) in self.gathered and is_whole(args[0]):
                _keep_own_part(args[0])  # DeepSpeed is about to drop the whole, and knows of no change to it
        elif name in _SIZE_QUERIES and is_sharded(args[0]):
            return func(torch.empty(args[0].ds_shape, dtype=args[0].dtype, device="meta"), *args[1:], **kwargs)
        elif name in _PLACE_QUERIES and is_sharded(args[0]):
            return func(torch.empty(0, device=_built_on(args[0])))
        elif name not in _NEED_NO_VALUES and not name.startswith("is_"):
            self._gather(touched)
            if assigns and is_sharded(args[0]):  # as module.to() does
                args[0].ds_built_on = args[1].device
        return func(*args, **kwargs)

    def _gather(self, touched: list[Sharded]) -> None:
        for parameter in touched:
            is_ours = self.gathered.pop(id(parameter), None) is not None
            if not is_whole(parameter):
                parameter.all_gather()
                # Storage of its own, so that views of it can be counted.
                parameter.data, is_ours = parameter.data.to(_built_on(parameter), copy=True), True
            _move(parameter, _built_on(parameter))
            if is_ours:  # else the user's own GatheredParameters holds it
                self.gathered[id(parameter)] = parameter
        for key, parameter in list(self.gathered.items())[: -max(_KEPT_WHOLE, len(touched))]:
            if not is_viewed(parameter):  # a write through the view would be lost
                _put_back(self.gathered.pop(key), self._device)


def _caller_is_deepspeed() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in DISPATCHING + _COMMUNICATING:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("deepspeed.")


def _built_on(parameter: Tensor) -> torch.device:
    device: torch.device = vars(parameter).get("ds_built_on", parameter.device)
    return device


def _move(parameter: Tensor, device: torch.device) -> None:
    if parameter.device != device:
        parameter.data = parameter.data.to(device)


def _keep_own_part(parameter: Sharded) -> None:
    size = parameter.ds_tensor.numel()
    part = parameter.data.reshape(-1)[dist.get_rank() * size :][:size]
    parameter.ds_tensor[: len(part)].copy_(part)


def _put_back(parameter: Sharded, device: torch.device) -> None:
    if is_whole(parameter):
        parameter.data = parameter.data.to(device).contiguous()
        dist.broadcast(parameter.data, 0)  # ranks may have drawn different values
        parameter.partition(has_been_updated=True)
