"""Building a model in shards, without changing what its constructor means.

Under a bare ``zero.Init`` a layer's weights are empty as soon as the layer exists. A parent's ``nn.init.normal_`` then
silently does nothing, ``deepcopy`` copies nothing, and every weight has one dimension.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rankwise.strategies.deepspeed.config_file import Config

DISPATCHING = ("torch.overrides", "torch._tensor", "torch.utils._device")
_KEPT_WHOLE = 2
_SIZE_QUERIES = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "nbytes"}
_NEED_NO_VALUES = {
    *("dtype", "device", "layout", "requires_grad", "requires_grad_", "grad", "grad_fn", "retains_grad"),
    *("element_size", "register_hook", "register_post_accumulate_grad_hook", "__hash__"),
}


def is_sharded(parameter: object) -> bool:
    return isinstance(parameter, nn.Parameter) and "ds_id" in vars(parameter)


def is_whole(parameter: Any) -> bool:
    return not is_sharded(parameter) or parameter.ds_status.name == "AVAILABLE"


def whole_shape(parameter: Any) -> torch.Size:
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
            shard_layer(layer)

    sharder._post_init_method = shard_if_it_has_values
    return sharder


@contextmanager
def as_if_whole() -> Iterator[None]:
    """Sharded parameters report their whole shape, and are gathered while code touches their values."""
    mode = _GatherOnTouch()
    with mode:
        yield
    for parameter in mode.gathered.values():
        _put_back(parameter)


class _GatherOnTouch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.gathered: dict[int, Any] = {}
        """The least recently touched comes first."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        touched = list(filter(is_sharded, operands((*args, *kwargs.values()))))
        if not touched:
            return func(*args, **kwargs)
        is_property = func.__name__ in ("__get__", "__set__")
        name = func.__self__.__name__ if is_property else func.__name__  # type: ignore[attr-defined]
        if _caller_is_deepspeed():
            if (name, func.__name__) == ("data", "__set__") and id(args[0]) in self.gathered and is_whole(args[0]):
                _keep_own_part(args[0])  # DeepSpeed is about to drop the whole, and knows of no change to it
        elif name in _SIZE_QUERIES and is_sharded(args[0]):
            return func(torch.empty(args[0].ds_shape, dtype=args[0].dtype, device="meta"), *args[1:], **kwargs)
        elif name not in _NEED_NO_VALUES and not name.startswith("is_"):
            self._gather(touched)
        return func(*args, **kwargs)

    def _gather(self, touched: list[Any]) -> None:
        for parameter in touched:
            if not is_whole(parameter):
                parameter.all_gather()
                parameter.data = parameter.data.clone()  # storage of its own, so that views of it can be counted
            elif self.gathered.pop(id(parameter), None) is None:
                continue  # the user's own GatheredParameters holds it
            self.gathered[id(parameter)] = parameter
        for key, parameter in list(self.gathered.items())[: -max(_KEPT_WHOLE, len(touched))]:
            if not _is_viewed(parameter):
                _put_back(self.gathered.pop(key))


def _caller_is_deepspeed() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in DISPATCHING:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("deepspeed.")


def _is_viewed(parameter: Tensor) -> bool:
    """A write through a live view, such as a ``state_dict`` entry, would be lost if the parameter were sharded now."""
    storage = parameter.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


def _keep_own_part(parameter: Any) -> None:
    size = parameter.ds_tensor.numel()
    part = parameter.data.reshape(-1)[dist.get_rank() * size :][:size]
    parameter.ds_tensor[: len(part)].copy_(part)


def _put_back(parameter: Any) -> None:
    if is_whole(parameter):
        parameter.data = parameter.data.contiguous()
        dist.broadcast(parameter.data, 0)  # ranks may have drawn different values
        parameter.partition(has_been_updated=True)
