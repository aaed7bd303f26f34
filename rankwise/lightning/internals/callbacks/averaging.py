"""Lightning's weight-averaging callbacks, where the engine holds only a part of each weight on each rank.

The average is a whole copy of the model, made before the engine takes it. Weights travel one at a time.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.checkpoints.state import TrainingState
from rankwise.lightning.internals.checkpoints.saving import Files
from rankwise.lightning.internals.engine_view import EngineView
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import Callback, LightningModule, Trainer, WeightAveraging


class _WholeModel:
    """As much of a module as torch's ``AveragedModel`` and Lightning's SWA read."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state

    def parameters(self) -> Iterator[Tensor]:
        return map(self._state.read_weight, self._state.module.parameters())

    def buffers(self) -> Iterator[Tensor]:
        yield from self._state.module.buffers()


def adapt_stochastic_averaging(callback: Callback, engine: EngineView, patches: Patches) -> None:
    def update(stock: Callable[..., None], average: nn.Module, module: nn.Module, *args: object) -> None:
        stock(average, _WholeModel(engine.state), *args)

    patches.around(callback, "update_parameters", update)
    patches.set(callback, "transfer_weights", lambda average, _: _copy_weights(engine, average))


def adapt_weight_averaging(callback: WeightAveraging, engine: EngineView, files: Files, patches: Patches) -> None:
    def exchange(module: nn.Module, *, swap: bool) -> None:
        assert callback._average_model is not None
        average = callback._average_model.module
        _copy_weights(engine, average, swap=swap)
        for averaged, buffer in zip(average.buffers(), module.buffers(), strict=True):
            present = buffer.clone()
            buffer.data.copy_(averaged)
            if swap:
                averaged.data.copy_(present)

    def with_whole_weights(hook: Callable[..., None], *args: object) -> None:
        with Patches() as during:
            during.around(
                callback._average_model, "update_parameters", lambda update, _: update(_WholeModel(engine.state))
            )
            hook(*args)

    def load(hook: Callable[..., None], trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        requested: list[dict[str, Tensor]] = []
        with Patches() as during:
            during.set(module, "load_state_dict", lambda weights: requested.extend([weights]))
            hook(trainer, module, checkpoint)
        for weights in requested:
            files.load_weights(module, {"state_dict": weights}, strict=True)

    patches.set(callback, "_swap_models", partial(exchange, swap=True))
    patches.set(callback, "_copy_average_to_current", partial(exchange, swap=False))
    patches.around(callback, "on_train_batch_end", with_whole_weights)
    patches.around(callback, "on_train_epoch_end", with_whole_weights)
    patches.around(callback, "on_load_checkpoint", load)


@torch.no_grad()
def _copy_weights(engine: EngineView, average: nn.Module, *, swap: bool = False) -> None:
    state = engine.state
    for averaged, parameter in zip(average.parameters(), state.module.parameters(), strict=True):
        present = state.read_weight(parameter).clone() if swap else None
        state.write_weight(parameter, averaged.detach().to(engine.context.device))
        if present is not None:
            averaged.data.copy_(present)
