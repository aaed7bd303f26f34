"""Errors that several engines raise."""

from collections.abc import Container

from torch import Tensor, nn
from torch.optim import LBFGS, Adafactor, Optimizer

from rankwise.errors import ConfigurationError


def refuse_if_it_needs_whole_gradients(optimizer: Optimizer, strategy: str) -> None:
    if isinstance(optimizer, LBFGS | Adafactor):
        raise ConfigurationError(
            f"strategy={strategy!r} gives each rank a part of the gradients, and {type(optimizer).__name__} "
            "needs them whole. Use another optimizer, or strategy='ddp'."
        )


def unused_parameters_error(module: nn.Module, unused: Container[Tensor], rank: int, fix: str) -> ConfigurationError:
    names = [name for name, parameter in module.named_parameters() if parameter in unused]
    shown = ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
    return ConfigurationError(
        f"On rank {rank}, these parameters got no gradient from the loss: {shown}. {fix} "
        "If they are never used, remove them or set requires_grad=False before training starts."
    )
