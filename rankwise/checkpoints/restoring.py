"""Putting a checkpoint's weights and optimizer state into a model, with errors that name the file."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.checkpoints.deferred import Deferred, fetch_all, rewrite
from rankwise.checkpoints.failures import reported
from rankwise.checkpoints.state import Moments, PartitionedState, TrainingState
from rankwise.collectives import Collective
from rankwise.errors import CheckpointError

_BATCH_BYTES = 16 * 2**20
# Options that tell one family of optimizers from another, whatever the implementation or the release.
_TELLING_OPTIONS = {"alpha", "betas", "etas", "history_size", "lr_decay", "momentum", "rho"}


@dataclass(frozen=True)
class Restorer:
    """Every method is collective."""

    path: object
    state: TrainingState
    collective: Collective

    def weights(self, weights: Mapping[str, Any], *, strict: bool = True) -> None:
        if isinstance(self.state, PartitionedState):
            self._partitioned_weights(weights, strict)
            return
        with reported("load", self.path, self.collective):
            misfit = self._misfit(weights, strict)
            weights = fetch_all(weights)
            # The module's own load hooks may mend a misfit, so try; torch copies what fits before it raises.
            backup = None if misfit is None else copy.deepcopy(self.state.weights())
            try:
                self.state.load_weights(weights, strict=strict)
            except RuntimeError as error:
                if backup is None:
                    raise
                self.state.load_weights(backup, strict=False)
                raise CheckpointError(misfit) from error

    def _partitioned_weights(self, weights: Mapping[str, Any], strict: bool) -> None:
        with reported("load", self.path, self.collective):
            if misfit := self._misfit(weights, strict):
                raise CheckpointError(misfit)
        for batch in _batches(weights):
            fetched = self.fetch(batch)
            with reported("load", self.path):
                self.state.load_weights(fetched, strict=False)

    def _misfit(self, weights: Mapping[str, Any], strict: bool) -> str | None:
        entries = self.state.entries()
        parameters = {id(parameter) for parameter in self.state.module.parameters()}
        shapes = {
            name: self.state.shape(value) if id(value) in parameters else value.shape
            for name, value in entries.items()
            if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
        }
        problems = {
            "of another shape": [
                f"{name} ({list(weights[name].shape)} saved, {list(shape)} here)"
                for name, shape in shapes.items()
                if isinstance(weights.get(name), Tensor) and weights[name].shape != shape
            ],
            "missing from it": [name for name in entries if strict and name not in weights],
            "not in the model": [name for name in weights if strict and name not in entries],
        }
        found = [
            f"{len(names)} {problem}: {', '.join(names[:4])}{', ...' if len(names) > 4 else ''}"
            for problem, names in problems.items()
            if names
        ]
        if not found:
            return None
        return (
            f"its weights are not those of this {type(self.state.module).__name__} ({'; '.join(found)}). "
            "Build the model as it was built then, or pass this model's checkpoint."
        )

    def check_optimizer(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
        with reported("load", self.path, self.collective):
            both = (saved["param_groups"], self.state.groups(optimizer))
            saved_sizes, sizes = ([len(group["params"]) for group in groups] for groups in both)
            if saved_sizes != sizes:
                raise CheckpointError(
                    f"its optimizer has groups of {saved_sizes} parameters, and this one of {sizes}. "
                    "Build the optimizer as it was built then, or load the weights alone."
                )
            saved_options, options = (sorted(_TELLING_OPTIONS & set().union(*groups)) for groups in both)
            if saved_options and options and not set(saved_options) & set(options):
                raise CheckpointError(
                    f"it holds another kind of optimizer, with the options {saved_options}, where this "
                    f"{type(optimizer).__name__} has {options}. Use the same kind, or load the weights alone."
                )

    def optimizer(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
        moments = _FetchedOnDemand(saved["state"]) if isinstance(self.state, PartitionedState) else None
        with reported("load", self.path):
            self.state.load_optimizer_state(
                optimizer, self.fetch(saved) if moments is None else {**saved, "state": moments}
            )
        if moments is not None:
            with reported("load", self.path, self.collective):
                if moments.error is not None:
                    raise moments.error

    def fetch(self, value: object) -> Any:
        with reported("load", self.path, self.collective):
            return fetch_all(value)


class _FetchedOnDemand(UserDict[object, Moments]):
    """An optimizer's saved state, read a parameter at a time.

    Engines differ in which ranks ask for which parameter. So a rank that cannot read one goes on with zeros, and keeps
    the error until all ranks can hear of it.
    """

    error: Exception | None = None

    def __getitem__(self, index: object) -> Any:
        moments = self.data[index]
        if self.error is None:
            try:
                return fetch_all(moments)
            except Exception as error:
                self.error = error
        return rewrite(_zeros_if_deferred, moments)


def _zeros_if_deferred(_: str, leaf: object) -> object:
    return torch.zeros(leaf.shape, dtype=leaf.dtype, device="cpu") if isinstance(leaf, Deferred) else leaf


def _batches(weights: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    batch: dict[str, Any] = {}
    size = 0
    for name, value in weights.items():
        batch[name] = value
        size += value.numel() * value.element_size() if isinstance(value, Deferred) else 0
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch
