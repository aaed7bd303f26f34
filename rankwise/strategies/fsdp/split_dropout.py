"""Dropout on activations that are split. With the replica's common generator, every part would get the same mask."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rankwise.strategies.fsdp.layer_plan import Styles, pairs

Apart = Callable[..., AbstractContextManager[None]]


def attach(root: nn.Module, styles: Styles, apart: Apart) -> None:
    """``apart`` gives the context in which this rank draws numbers of its own."""
    for layer in root.modules():
        if isinstance(layer, nn.Dropout) and layer.p:
            vars(layer)["forward"] = partial(_drop_from_part, apart, layer, layer.forward)
    for parent, (columns, row) in pairs(root, styles).items():
        if _has_dropout(parent):
            _Region(parent, columns, row, apart)


def _has_dropout(module: nn.Module) -> bool:
    rates = [value for name, value in vars(module).items() if "drop" in name and isinstance(value, float)]
    return any(rates) or any(isinstance(each, nn.Dropout) and each.p for each in module.children())


def _drop_from_part(apart: Apart, layer: nn.Module, stock: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    if not (layer.training and isinstance(input, DTensor)):
        return stock(input)
    with apart() if any(each.is_shard() for each in input.placements) else nullcontext():
        whole: Any = input.contiguous()
        dropped = stock(whole.to_local().clone())  # the layer may work in place
    return DTensor.from_local(dropped, input.device_mesh, input.placements, shape=whole.shape, stride=whole.stride())


class _Region:
    """From the last of the layers that split a module's activations to the one that joins them."""

    def __init__(self, parent: nn.Module, columns: Sequence[nn.Module], row: nn.Module, apart: Apart) -> None:
        self._parent, self._columns, self._apart = parent, columns, apart
        self._waiting: set[nn.Module] = set()
        self._open = ExitStack()
        vars(parent)["forward"] = update_wrapper(partial(self._forward, parent.forward), parent.forward)
        for column in columns:
            column.register_forward_hook(self._after_column)
        row.register_forward_pre_hook(lambda *_: self._open.close())

    def _forward(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._waiting = set(self._columns if self._parent.training else ())
        try:
            return stock(*args, **kwargs)
        finally:  # a recomputation stops as soon as it has what backward needs
            self._waiting = set()
            self._open.close()

    def _after_column(self, column: nn.Module, *_: object) -> None:
        if self._waiting == {column}:
            self._open.enter_context(self._apart(only_if_used=True))
        self._waiting.discard(column)
