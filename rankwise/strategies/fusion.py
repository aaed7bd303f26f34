"""torch's fused Adam kernel, for the steps in which it is known to be right.

Only the update and the optimizer's post-step hooks see the switch, so checkpoints hold the user's own settings.
It is narrow on purpose: fused SGD in bfloat16 may not update at all, and fused AdamW misreads a sliced parameter.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer


def fuse(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Switch on the fused kernel in the groups that allow it, once the gradients exist. Returns those groups."""
    if type(optimizer) not in (Adam, AdamW):
        return []
    groups = [group for group in optimizer.param_groups if _allows_fusion(optimizer, group)]
    for group in groups:
        group["fused"] = True
        for parameter in group["params"]:
            state = optimizer.state.get(parameter)
            if state and not parameter.is_cpu and state["step"].is_cpu:  # as loaded for the unfused kernel
                state["step"] = state["step"].to(parameter.device, torch.float32)
    return groups


def unfuse(groups: list[dict[str, Any]]) -> None:
    for group in groups:
        group["fused"] = None
        # Unlike the default kernel it does not tell autograd, which would then differentiate through stale weights.
        torch.autograd.graph.increment_version([each for each in group["params"] if each.grad is not None])


def _allows_fusion(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    if group["fused"] is not None or group["foreach"] is not None or group["capturable"] or group["differentiable"]:
        return False
    if any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"])):
        return False
    meshes = set()
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        moments = [value for key, value in optimizer.state.get(parameter, {}).items() if key != "step"]
        tensors = [parameter, gradient, *moments]
        mesh = parameter.device_mesh if _is_sharded(parameter) else None
        if mesh is not None:
            if not all(_is_sharded(each) and each.placements == parameter.placements for each in tensors):
                return False
            with torch.no_grad():
                tensors = [each.to_local() for each in tensors]
        meshes.add(mesh)
        # The kernel checks no shapes, and would run past the end of moments that were loaded for another model.
        shape = tensors[0].shape
        for tensor in tensors:
            if not (_is_dense_float32(tensor) and tensor.shape == shape):
                return False
    return len(meshes) <= 1  # one call takes the whole group


def _is_sharded(tensor: object) -> bool:
    loaded = sys.modules.get("torch.distributed.tensor")  # importing it would cost every job a second
    return loaded is not None and type(tensor) is loaded.DTensor


def _is_dense_float32(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype is torch.float32
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
    )
