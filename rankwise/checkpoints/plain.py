"""``strategy.save`` and ``strategy.load`` for plain loops."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

if TYPE_CHECKING:
    from rankwise.strategies import Strategy


def save(strategy: Strategy, path: str | os.PathLike[str], items: dict[str, Any]) -> None:
    keep = strategy.is_rank_zero
    checkpoint: dict[str, Any] = {}
    for name, item in items.items():
        if isinstance(item, nn.Module):
            checkpoint["state_dict"] = strategy.state.weights(keep=keep)
        elif isinstance(item, Optimizer):
            checkpoint.setdefault("optimizer_states", []).append(strategy.state.optimizer_state(item, keep=keep))
        else:
            checkpoint[name] = item.state_dict() if hasattr(item, "state_dict") else item
    if keep:
        torch.save(checkpoint, path)
    strategy.barrier()


def load(strategy: Strategy, path: str | os.PathLike[str], items: dict[str, Any]) -> dict[str, Any]:
    checkpoint: dict[str, Any] = torch.load(path, map_location="cpu")
    for name, item in items.items():
        if isinstance(item, nn.Module):
            strategy.state.load_weights(checkpoint.pop("state_dict"))
        elif isinstance(item, Optimizer):
            strategy.state.load_optimizer_state(item, checkpoint["optimizer_states"].pop(0))
        else:
            item.load_state_dict(checkpoint.pop(name))
    return checkpoint
