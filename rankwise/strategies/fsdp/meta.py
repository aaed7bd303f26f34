"""Building a model without its weights, and giving it them one layer at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rankwise.errors import ConfigurationError
from rankwise.strategies.mapped_building import is_pretrained, take_into_memory

Initialiser = Callable[[nn.Module], object]


@contextmanager
def parameters_on_meta(initialiser: Initialiser | None) -> Iterator[None]:
    """Drop each new parameter's memory if it can be initialised again. Buffers stay: few layers can remake theirs."""

    def drop(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if (
            type(parameter) is not nn.Parameter
            or parameter.is_meta
            or id(parameter) in kept
            or is_pretrained(parameter)
        ):
            return None
        if initialiser is None and _own_initialiser(module) is None:
            kept.add(id(parameter))  # so that tying it to another layer does not make a copy
            return None
        empty = nn.Parameter(parameter.detach().to("meta"), requires_grad=parameter.requires_grad)
        vars(empty).update(vars(parameter))
        return empty

    kept: set[int] = set()
    with register_module_parameter_registration_hook(drop):  # type: ignore[arg-type]
        yield


class Materialiser:
    """Initialises meta tensors whole and on the CPU, so that they get the values that one process would draw."""

    def __init__(self, root: nn.Module, initialiser: Initialiser | None, device: torch.device) -> None:
        self._initialiser, self._device = initialiser, device
        self._pending = {
            module: name or type(root).__name__
            for name, module in root.named_modules()
            if any(tensor.is_meta for tensor in own_tensors(module).values())
        }

    def __call__(self, module: nn.Module) -> None:
        """Give ``module``'s own tensors their values. Call it on children before their parents."""
        if self._device.type == "cpu":  # on the way to any other device, they are copied
            take_into_memory(module)
        if module not in self._pending:
            return
        tensors = own_tensors(module)
        empty = {name: tensor for name, tensor in tensors.items() if tensor.is_meta}
        for name, tensor in tensors.items():
            # Tensors that have values, such as one tied to an earlier layer, keep them: the layer resets a dummy.
            setattr(module, name, _unset_like(tensor))
        with torch.no_grad():
            if self._initialiser is not None:
                self._initialiser(module)
            elif reset := _own_initialiser(module):
                reset()
        values = own_tensors(module)
        for name, tensor in tensors.items():
            setattr(module, name, tensor)
        has_initialiser = self._initialiser is not None or _own_initialiser(module) is not None
        if unset := [name for name in empty if not has_initialiser or values[name].isnan().any()]:
            raise ConfigurationError(
                f"{self._pending[module]} ({type(module).__name__}) has {', '.join(unset)} on the meta device, and "
                "nothing gives that a value. Set it in a reset_parameters() method, or in FSDP(param_init_fn=...)."
            )
        for name, tensor in empty.items():
            # In place, so that ties hold. torch.utils.swap_tensors refuses an RNN's weakly referenced weights.
            torch._C._swap_tensor_impl(tensor, values[name])


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def _own_initialiser(module: nn.Module) -> Callable[[], object] | None:
    # nn.MultiheadAttention's has the underscore.
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def _unset_like(tensor: Tensor) -> Tensor:
    unset = torch.full(tensor.shape, torch.nan if tensor.is_floating_point() else 0, dtype=tensor.dtype, device="cpu")
    return nn.Parameter(unset, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else unset
