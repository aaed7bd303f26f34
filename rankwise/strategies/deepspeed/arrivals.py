"""Checks on each gradient that a backward pass produces, before DeepSpeed takes it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor

from rankwise.errors import ConfigurationError
from rankwise.strategies.parameter_classes import stored_gradient
from rankwise.strategies.redirect import intercept
from rankwise.strategies.routes import Routes

if TYPE_CHECKING:
    from deepspeed.runtime.base_optimizer import ZeROOptimizer


class Arrivals:
    """Make it before the engine, so that its hooks run first.

    From stage 2 on, DeepSpeed adds up gradients by the order in which they arrive, whatever they belong to.
    """

    def __init__(self, parameters: Sequence[Tensor], names: dict[Tensor, str], routes: Routes, stage: int) -> None:
        self._names, self._routes, self._stage = names, routes, stage
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._check) for parameter in parameters]
        self._arrived: set[Tensor] | None = None

    def watch_reductions(self, zero: ZeROOptimizer) -> None:
        if self._stage == 2:
            intercept(zero, "reduce_ipg_grads", self._reduce)
        elif self._stage == 3:
            intercept(zero, "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads", self._reduce)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @contextmanager
    def recording(self) -> Iterator[set[Tensor]]:
        """Around a backward pass. Gives the parameters that get a gradient in it."""
        self._arrived = set()
        try:
            yield self._arrived
        finally:
            self._arrived = None
        if self._stage > 1:
            self._routes.compare("the end of the backward pass")

    def _reduce(self, reduce: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._arrived is not None:
            self._routes.compare("a reduction of gradients")
        return reduce(*args, **kwargs)

    def _check(self, parameter: Tensor) -> None:
        name, gradient = self._names[parameter], stored_gradient(parameter)
        if self._arrived is None:
            raise ConfigurationError(
                "loss.backward() was called directly, which DeepSpeed cannot follow. "
                "Call strategy.backward(loss), or self.manual_backward(loss) in a LightningModule."
            )
        if gradient is not None and gradient.is_sparse:
            raise sparse_gradient_error(name, self._stage)
        if self._stage > 1 and not is_in_leaf(parameter):
            if parameter in self._arrived:
                raise ConfigurationError(
                    f"{name} got two gradients in one backward pass, and ZeRO stage {self._stage} reduces each as it "
                    "arrives. That happens when a layer runs twice under reentrant checkpointing. Pass "
                    "use_reentrant=False, or use strategy='deepspeed_stage_1'."
                )
            self._routes.note(f"the gradient of {name}")
        self._arrived.add(parameter)


def is_in_leaf(parameter: Tensor) -> bool:
    """Stage 3 gathers and reduces a leaf module as one, so ranks may use different parameters of it."""
    return "ds_z3_leaf_module" in vars(parameter)


def sparse_gradient_error(name: str, stage: int) -> ConfigurationError:
    return ConfigurationError(
        f"{name} gets a sparse gradient, and ZeRO stage {stage} partitions only dense ones. "
        "Drop sparse=True, or use strategy='ddp'."
    )
