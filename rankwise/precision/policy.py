"""Which dtype weights, inputs and arithmetic have."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rankwise.containers import map_tensors
from rankwise.errors import ConfigurationError
from rankwise.precision.scaling import LossScaler, make_grad_scaler


class Precision:
    """A dtype policy. It holds no training state, so one instance can serve many runs.

    Args:
        name: What the plan and ``trainer.precision`` show.
        dtype: The dtype of weights and inputs. None leaves them as they are.
        autocast: The dtype that autocast computes in. None turns autocast off.
        scale_loss: Scale the loss dynamically, so that small float16 gradients survive.
        scaler_options: Arguments of ``torch.amp.GradScaler``, such as ``init_scale``.
    """

    def __init__(
        self,
        name: str,
        *,
        dtype: torch.dtype | str | None = None,
        autocast: torch.dtype | str | None = None,
        scale_loss: bool = False,
        scaler_options: dict[str, Any] | None = None,
    ) -> None:
        if scaler_options and not scale_loss:
            raise ConfigurationError(f"scaler_options={scaler_options} needs loss scaling. Pass scale_loss=True too.")
        self.name = name
        self.dtype = _floating_dtype(dtype)
        self.autocast = _floating_dtype(autocast)
        self.scale_loss = scale_loss
        self.scaler_options = scaler_options or {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.autocast or self.dtype or torch.float32

    def building(self) -> AbstractContextManager[Any]:
        """The context in which new weights get this policy's dtype."""
        return _default_dtype(self.dtype) if self.dtype else nullcontext()

    def computing(self, device: torch.device) -> AbstractContextManager[Any]:
        """The context for a forward pass."""
        if self.autocast is None:
            return self.building()
        # With the cache, a no-grad forward or an optimizer step inside the context leaves stale casts behind.
        return torch.autocast(device.type, dtype=self.autocast, cache_enabled=False)

    def convert_module(self, module: nn.Module) -> None:
        if self.dtype is torch.float64:
            module.double()  # as Lightning does: unlike `to`, it leaves the state of torchmetrics as it is
        elif self.dtype is not None:
            with _SparingComplex():
                module.to(dtype=self.dtype)

    def convert_input(self, batch: object) -> Any:
        if self.dtype is None:
            return batch
        return map_tensors(lambda tensor: tensor.to(self.dtype) if tensor.is_floating_point() else tensor, batch)

    def make_scaler(self, device: torch.device) -> LossScaler | None:
        return LossScaler(make_grad_scaler(device, **self.scaler_options)) if self.scale_loss else None


class _SparingComplex(TorchFunctionMode):
    """``Module.to`` casts complex tensors to a real dtype too, which drops their imaginary parts."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return args[0] if func is torch.Tensor.to and args[0].is_complex() else func(*args, **kwargs or {})


def _floating_dtype(given: torch.dtype | str | None) -> torch.dtype | None:
    if given is None:
        return None
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ConfigurationError(f"{given!r} is not a floating-point dtype. Pass one like torch.bfloat16.")
    return dtype


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
