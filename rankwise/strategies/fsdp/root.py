"""The outermost unit, which holds every parameter that no block does."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.containers import map_tensors, tensors_in
from rankwise.strategies.fsdp import compat


class Root(nn.Module):
    """Stands above the user's module, which so keeps its class and may be a container or call itself."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module


class Passes:
    """Runs any code as the root's forward pass: a step, or a call of a submodule from a callback or a plain loop."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._state = root._get_fsdp_state()
        self._state._lazy_init()  # now, or the first block to be called would take itself for the root
        self._opener: object = None
        self._handled: BaseException | None = None
        self.on_open: list[Callable[[], None]] = []
        self.on_close: list[Callable[[], None]] = []
        """Not called when the pass fails: they may communicate."""
        self.states = {group: state for state in self._state._state_ctx.all_states for group in groups_of(state)}
        self.groups = list(self.states)
        self.units = {group: state for group, state in self.states.items() if state is not self._state}
        # FSDP keeps the tensors of its first gather for good, so those must not be made under inference_mode.
        for group in self.groups:
            gather([group])
            group._to_sharded()
        own = {id(each.sharded_param) for group in groups_of(self._state) for each in group.fsdp_params}
        for module in root.module.modules():
            if any(id(parameter) in own for parameter in module.parameters()):
                module.register_forward_pre_hook(self._before_module, prepend=True)
                module.register_forward_hook(self._after_module, always_call=True)

    @property
    def is_open(self) -> bool:
        return self._opener is not None

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_open:
            return function(*args, **kwargs)
        self._open(self)
        output = None
        try:
            output = function(*args, **kwargs)
        finally:
            output = self._close(output)
        return output

    def expect_backward(self, loss: Tensor) -> None:
        """FSDP hooks a pass's outputs, and would never reduce a loss that it did not find among them."""
        if loss.requires_grad:
            loss.register_hook(self._state._pre_backward)

    def end_backward(self) -> None:
        """Reduce and free whatever the units still hold."""
        with torch.no_grad():
            self._state._root_post_backward_final_callback()

    def reshard(self) -> None:
        """Put the shards back in the modules, and free the whole parameters."""
        for group in self.groups:
            group._to_sharded()

    def in_use(self) -> list[compat.FSDPParamGroup]:
        """The groups that the code which is running expects to stay gathered."""
        is_running = self.is_open or torch._C._current_graph_task_id() != -1
        return [
            group
            for group in self.groups
            if group.is_unsharded and (is_running or group._training_state.name == "FORWARD")
        ]

    @contextmanager
    def resharded(self, device: torch.device) -> Iterator[list[compat.FSDPParamGroup]]:
        """Inside, the shards can be read and written, even in the middle of a pass. Gives the groups ``in_use``."""
        in_use = self.in_use()
        self.reshard()
        yield in_use
        if in_use:
            torch.get_device_module(device).synchronize()  # FSDP's streams wait for writes only when a pass begins
        gather(in_use)

    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if self._opener is None:
            self._open(module)

    def _after_module(self, module: nn.Module, args: tuple[Any, ...], output: object) -> Any:
        return self._close(output) if self._opener is module else output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _open(self, opener: object) -> None:
        for listener in self.on_open:
            listener()
        self._state._pre_forward(self._root, (None,), {})  # before 2.13, torch on a GPU expects an input
        self._opener, self._handled = opener, sys.exc_info()[1]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _close(self, output: object) -> Any:
        has_failed = sys.exc_info()[1] is not self._handled
        self._opener = self._handled = None
        for listener in () if has_failed else self.on_close:
            listener()
        output = self._state._post_forward(self._root, (), without_views(output))
        if not torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1:
            self.reshard()  # no backward will, and an optimizer built now must get the shards
        return output


def gather(groups: list[compat.FSDPParamGroup]) -> None:
    for group in groups:
        group.unshard()
        group.wait_for_unshard()


def without_views(output: object) -> Any:
    """Changing a view in place, as ``ReLU(inplace=True)`` may, drops the hook that FSDP has put on it."""

    def is_view(tensor: Tensor) -> bool:
        return tensor.requires_grad and tensor._base is not None

    if not (torch.is_grad_enabled() and any(is_view(tensor) for tensor in tensors_in(output))):
        return output
    return map_tensors(lambda tensor: tensor.clone() if is_view(tensor) else tensor, output)


def groups_of(state: compat.FSDPState) -> list[compat.FSDPParamGroup]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # older versions of torch
