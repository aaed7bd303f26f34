"""BatchNorm over the global batch, on any device: torch's ``SyncBatchNorm`` refuses all but GPUs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from rankwise.collectives import Collective
from rankwise.errors import ConfigurationError


class _GlobalBatchNorm(_BatchNorm):
    collective: Collective
    original_class: type[_BatchNorm]

    def _check_input_dim(self, input: Tensor) -> None:
        self.original_class._check_input_dim(self, input)

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        self._check_input_dim(input)
        values = input if input.dtype is torch.float64 else input.float()
        others = [0, *range(2, input.dim())]
        shape = [1, -1] + [1] * (input.dim() - 2)
        rows = values.new_full((1,), input.numel() // input.shape[1])
        totals = self.collective.reduce(torch.cat([values.sum(others), rows]), "sum", sync_grads=True)
        count = totals[-1].detach()
        mean = totals[:-1] / count
        centred = values - mean.view(shape)
        variance = self.collective.reduce(centred.square().sum(others), "sum", sync_grads=True) / count
        self._track(mean.detach(), variance.detach() * count / (count - 1))
        output: Tensor = centred * torch.rsqrt(variance + self.eps).view(shape)
        if self.weight is not None:
            output = output * self.weight.view(shape)
        if self.bias is not None:
            output = output + self.bias.view(shape)
        return output.to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if not self.track_running_stats:
            return
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        weight = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), weight)
        self.running_var.lerp_(variance.to(self.running_var.dtype), weight)


@contextmanager
def synchronised_batch_norm(module: nn.Module, collective: Collective) -> Iterator[None]:
    """Change the class of each BatchNorm layer for a while. The layers and their parameters stay the same objects."""
    layers: dict[str, Any] = {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, _BatchNorm) and not isinstance(layer, nn.SyncBatchNorm)
    }
    for name, layer in layers.items():
        if type(layer).forward is not _BatchNorm.forward or isinstance(layer, nn.modules.lazy.LazyModuleMixin):
            raise ConfigurationError(
                f"sync_batchnorm=True cannot synchronise {name!r}: a {type(layer).__name__} is lazy or has its own "
                "forward. Use torch's BatchNorm layers, or convert it with its library's tool and drop the flag."
            )
    fused_kernels = collective.device.type == "cuda"
    for layer in layers.values():
        vars(layer).update(original_class=type(layer), collective=collective, process_group=None)
        # Not a new layer: users and optimizers hold this one, and libraries look for SyncBatchNorm by its class.
        layer.__class__ = nn.SyncBatchNorm if fused_kernels else _GlobalBatchNorm
    try:
        yield
    finally:
        for layer in layers.values():
            layer.__class__ = layer.original_class
            del layer.original_class, layer.collective, layer.process_group
