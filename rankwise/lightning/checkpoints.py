"""Saving and loading Lightning checkpoints through any strategy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

if TYPE_CHECKING:
    from rankwise.lightning.bridge import Bridge


class Checkpoints:
    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._core = bridge.core
        self.io: Any = bridge.namespace.module("plugins").TorchCheckpointIO()
        self.from_ranks: dict[str, Any] = {}
        """After a spawn or fork: the optimizer and scheduler states of the ranks, which this process has none of."""
        self._deferred_weights: tuple[Mapping[str, Any], bool] | None = None

    def weights(self) -> dict[str, Any]:
        if self._core.attached:
            return self._core.state.weights(keep=self._core.is_rank_zero)
        weights: dict[str, Any] = self._bridge.lightning_module.state_dict()
        return weights

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if any(optimizer is own for own in self._core.optimizers):
            return self._core.state.optimizer_state(optimizer, keep=self._core.is_rank_zero)
        return optimizer.state_dict()  # from a fit before the latest validate, test or predict

    def save(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        if "optimizer_states" in checkpoint and not self._bridge.optimizers:
            checkpoint.update(self.from_ranks)
        if self._core.is_rank_zero:
            self.io.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def remove(self, path: Any) -> None:
        if self._core.is_rank_zero:
            self.io.remove_checkpoint(path)

    def load(self, path: Any, weights_only: bool | None) -> dict[str, Any]:
        checkpoint: dict[str, Any] = self.io.load_checkpoint(path, weights_only=weights_only)
        return checkpoint

    def load_weights(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        if self._core.attached:
            self._core.state.load_weights(checkpoint["state_dict"], strict=strict)
        elif self._core.needs.partitions_state:
            self._deferred_weights = (checkpoint["state_dict"], strict)  # the module may have been built in shards
        else:
            self._bridge.lightning_module.load_state_dict(checkpoint["state_dict"], strict=strict)

    def after_setup(self) -> None:
        if self._deferred_weights is not None:
            (weights, strict), self._deferred_weights = self._deferred_weights, None
            self._core.state.load_weights(weights, strict=strict)

    def load_optimizers(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self._bridge.optimizers, checkpoint["optimizer_states"], strict=True):
            self._core.state.load_optimizer_state(optimizer, saved)

    def before_release(self, *, failed: bool) -> None:
        self.io.teardown()
