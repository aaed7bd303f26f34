"""``fabric.init_module``."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rankwise.errors import ConfigurationError
from rankwise.lightning.internals.namespace import Namespace
from rankwise.strategies import Strategy
from rankwise.strategies.parameter_classes import ClassSwap


@contextmanager
def building(core: Strategy, namespace: Namespace, *, empty: bool) -> Iterator[None]:
    with core.precision.building():
        if empty and hasattr(core, "meta_init"):  # as in Fabric's FSDP, set-up then calls reset_parameters
            with patch.object(core, "meta_init", True), core.building():
                yield
        elif empty and core.needs.forward_communicates:
            with namespace.empty_init(True):  # the host's memory is not taken until it is written
                yield
        else:
            with (
                _guarding_shards(),
                namespace.empty_init(empty),
                core.device_as_default(building=True),
                core.building(),
            ):
                yield


@contextmanager
def _guarding_shards() -> Iterator[None]:
    """Until ``setup``, an edit of a parameter that was sharded as it was built would silently do nothing."""
    built: list[nn.Parameter] = []

    def note(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if type(parameter) is nn.Parameter and parameter.numel():
            built.append(parameter)

    with register_module_parameter_registration_hook(note):
        yield
    _GUARD.apply(each for each in built if not each.numel())


def _refuse_edit(
    kind: type,
    func: Callable[..., Any],
    types: object,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    kwargs, name = kwargs or {}, getattr(func, "__name__", "")
    with torch._C.DisableTorchFunctionSubclass():
        target = args[0] if args else kwargs.get("tensor")
        is_edit = name == "__setitem__" or (name.endswith("_") and not name.endswith(("__", "requires_grad_")))
        if is_edit and isinstance(target, Tensor) and not target.numel():
            raise ConfigurationError(
                f"{name}() would have no effect, because fabric.init_module() has sharded this parameter. Initialise "
                "the weights inside that block, pass empty_init=True, or edit them after setup(), inside "
                "`with fabric.strategy.whole_weights():`."
            )
        result = func(*args, **kwargs)
        if func == Tensor.data.__get__ and not result.numel():  # type: ignore[attr-defined]
            _GUARD.apply([result])
        return result


_GUARD = ClassSwap(__torch_function__=classmethod(_refuse_edit))
