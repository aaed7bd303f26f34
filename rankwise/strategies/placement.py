"""Placement for engines that move the parameters themselves, and timeouts for the groups that they open."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rankwise.collectives import Collective
from rankwise.collectives.torch_group import TorchCollective, set_timeout


def move_all_but_parameters(module: nn.Module, device: torch.device) -> None:
    """Buffers, and what else a module moves when ``to`` is called on it, such as the states of a metric."""

    def move(tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, nn.Parameter) or tensor.is_meta else tensor.to(device)

    for parameter in module.parameters():
        parameter.grad = None  # from an earlier run, and whole
    module._apply(move)


def share_timeout(world: Collective, groups: Iterable[dist.ProcessGroup | None]) -> None:
    """Device meshes and DeepSpeed open groups with torch's default timeout, and keep them for later launches."""
    if isinstance(world, TorchCollective) and world.timeout is not None:
        for group in groups:
            if isinstance(group, dist.ProcessGroup):
                set_timeout(group, world.timeout)
