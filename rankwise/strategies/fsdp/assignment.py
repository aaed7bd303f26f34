"""Refusing ``parameter.data = ...``, which a ``DTensor`` accepts and then ignores."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rankwise.errors import ConfigurationError
from rankwise.strategies.fsdp.state import local


@contextmanager
def data_assignment_refused(module: nn.Module) -> Iterator[None]:
    """Copying the value in would be wrong too: code that swaps weights expects the old tensor to survive.

    The class itself is patched, because torch's dispatch and fast kernels do not take a subclass of ``DTensor``.
    """
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    stock: Any = DTensor.data

    def assign(parameter: Tensor, value: Tensor) -> None:
        # `p.data -= x` assigns too, but the tensor that it has just changed in place.
        if id(parameter) in names and not local(value).detach().is_set_to(local(parameter).detach()):
            raise ConfigurationError(
                f"{names[id(parameter)]}.data = ... would have no effect, because FSDP has sharded the parameter. "
                "Change it in place, as in `p.data.copy_(value)` or `p.data.lerp_(other.data, 0.01)`."
            )
        stock.__set__(parameter, value)

    with patch.object(DTensor, "data", property(stock.__get__, assign)):
        yield
