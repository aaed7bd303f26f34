"""Lightning's weight-averaging callbacks, where the engine holds only a part of each weight on each rank.

The average is a whole copy of the model, made before the engine takes it. Weights travel one at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rankwise.lightning.internals.patches import Patches

if TYPE_CHECKING:
    from rankwise.lightning.bridge import Bridge


class _WholeModel:
    """As much of a module as torch's ``AveragedModel`` and Lightning's SWA read."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge

    def parameters(self) -> Iterator[Tensor]:
        return map(self._bridge.core.state.read_weight, self._bridge.lightning_module.parameters())

    def buffers(self) -> Iterator[Tensor]:
        yield from self._bridge.lightning_module.buffers()


def adapt_stochastic_averaging(callback: Any, bridge: Bridge, patches: Patches) -> None:
    def update(stock: Callable[..., None], average: nn.Module, module: nn.Module, *args: Any) -> None:
        stock(average, _WholeModel(bridge), *args)

    patches.around(callback, "update_parameters", update)
    patches.set(callback, "transfer_weights", lambda average, module: _exchange_weights(bridge, average, swap=False))


def adapt_weight_averaging(callback: Any, bridge: Bridge, patches: Patches) -> None:
    def exchange(module: nn.Module, *, swap: bool) -> None:
        average = callback._average_model.module
        _exchange_weights(bridge, average, swap=swap)
        for averaged, buffer in zip(average.buffers(), module.buffers(), strict=True):
            present = buffer.clone()
            buffer.data.copy_(averaged)
            if swap:
                averaged.data.copy_(present)

    def with_whole_weights(hook: Callable[..., None], *args: Any) -> None:
        with Patches() as during:
            during.around(callback._average_model, "update_parameters", lambda update, _: update(_WholeModel(bridge)))
            hook(*args)

    def load(hook: Callable[..., None], trainer: Any, module: nn.Module, checkpoint: dict[str, Any]) -> None:
        requested: list[Any] = []
        with Patches() as during:
            during.set(module, "load_state_dict", requested.append)
            hook(trainer, module, checkpoint)
        for weights in requested:
            bridge.load_model_state_dict({"state_dict": weights})

    patches.set(callback, "_swap_models", partial(exchange, swap=True))
    patches.set(callback, "_copy_average_to_current", partial(exchange, swap=False))
    patches.around(callback, "on_train_batch_end", with_whole_weights)
    patches.around(callback, "on_train_epoch_end", with_whole_weights)
    patches.around(callback, "on_load_checkpoint", load)


@torch.no_grad()
def _exchange_weights(bridge: Bridge, average: nn.Module, *, swap: bool) -> None:
    state = bridge.core.state
    for averaged, parameter in zip(average.parameters(), bridge.lightning_module.parameters(), strict=True):
        present = state.read_weight(parameter).clone() if swap else None
        state.write_weight(parameter, averaged.detach().to(bridge.root_device))
        if present is not None:
            averaged.data.copy_(present)
