"""A way back through the model, for a rank whose step ran it and then returned no loss."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.containers import tensors_in
from rankwise.strategies.graph import has_backward

_DEPTH = 2  # steps call self.model or self.model.encoder. Hooks on every layer would slow all steps down.


class OutputRecorder:
    """Holds what the step's own calls of submodules have returned, until the step ends."""

    def __init__(self) -> None:
        self._outputs: list[Any] | None = None
        self._open_calls = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:  # a copy of the model takes the hooks along, and they stay idle
        return OutputRecorder, ()

    @contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        """Enter it after the engine has added its own hooks, which wrap the outputs."""
        with ExitStack() as hooks:
            for layer in dict.fromkeys(_near_the_top(module, _DEPTH)):
                if not isinstance(layer, torch.jit.ScriptModule) and any(True for _ in layer.parameters()):
                    hooks.enter_context(layer.register_forward_pre_hook(self._enter))
                    hooks.enter_context(layer.register_forward_hook(self._leave, always_call=True))
            yield

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._outputs, self._open_calls = [], 0
        try:
            yield
        finally:
            self._outputs = None

    def zero_loss(self) -> Tensor | None:
        """A zero whose backward passes through all that was recorded. None if the model has not run."""
        outputs = [each for each in tensors_in(self._outputs) if each.requires_grad]
        return torch.stack([each.flatten()[:0].sum().real.float() for each in outputs]).sum() if outputs else None

    def _enter(self, layer: nn.Module, inputs: object) -> None:
        if not torch.compiler.is_compiling():
            self._open_calls += 1

    def _leave(self, layer: nn.Module, inputs: object, output: object) -> None:
        if not torch.compiler.is_compiling():
            self._open_calls -= 1
            if self._outputs is not None and not self._open_calls and has_backward():
                self._outputs.append(output)


def _near_the_top(module: nn.Module, depth: int) -> Iterator[nn.Module]:
    for child in module.children() if depth else ():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _near_the_top(child, depth)
        else:
            yield child
            yield from _near_the_top(child, depth - 1)
