"""The methods of Fabric that do a strategy's work themselves. The others reach ours through ``fabric.strategy``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from rankwise.collectives.rank_order import rank_zero_first
from rankwise.lightning.fabric.bridge import FabricBridge
from rankwise.lightning.fabric.connector import connect_fabric
from rankwise.lightning.internals.fabric import wrappers
from rankwise.lightning.internals.fabric.namespace import FabricNamespace
from rankwise.lightning.internals.stock_classes import derived

if TYPE_CHECKING:
    from lightning.fabric import Fabric as Stock
else:
    Stock = object

F = TypeVar("F", bound=Callable[..., Any])


def _for_our_strategies(method: F) -> F:
    """Under a strategy that only Lightning can run, Fabric's own method applies."""

    @wraps(method)
    def choose(self: Adapter, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.strategy, FabricBridge):
            return method(self, *args, **kwargs)
        return getattr(super(Adapter, self), method.__name__)(*args, **kwargs)

    return cast(F, choose)


class Adapter(Stock):
    """Comes just before either namespace's ``Fabric`` among the bases."""

    @property
    def _bridge(self) -> FabricBridge:
        return cast(FabricBridge, self._strategy)

    @_for_our_strategies
    def setup(
        self,
        module: nn.Module,
        *optimizers: Optimizer,
        scheduler: LRScheduler | None = None,
        move_to_device: bool = True,
        _reapply_compile: bool = True,
    ) -> Any:
        """Hand a model and its optimizers to the strategy. Returns them wrapped, and then ``scheduler``."""
        self._refuse_wrapped("setup", module, *optimizers)
        model, wrapped = self._set_up(module, optimizers, move_to_device, _reapply_compile)
        self.call("on_after_setup", fabric=self, module=model)
        return (model, *wrapped, *([] if scheduler is None else [scheduler])) if optimizers else model

    @_for_our_strategies
    def setup_module(self, module: nn.Module, move_to_device: bool = True, _reapply_compile: bool = True) -> Any:
        """Hand a model to the strategy, for inference or before ``setup_optimizers``."""
        self._refuse_wrapped("setup_module", module)
        return self._set_up(module, (), move_to_device, _reapply_compile)[0]

    def _set_up(
        self, module: nn.Module, optimizers: Sequence[Optimizer], may_move: bool, compiles_outside: bool
    ) -> tuple[nn.Module, list[wrappers.FabricOptimizer]]:
        self._validate_launched()
        bridge = self._bridge
        module, compiling = bridge.namespace.uncompiled(module)
        if compiling is not None and not compiles_outside:
            module.compile(**compiling)
        if not may_move:
            bridge.models.require_placed(module)
        model = bridge.models.set_up(module, optimizers, compiling if compiles_outside else None)
        wrapped = [wrappers.wrap_optimizer(bridge, each, self._callbacks) for each in optimizers]
        for each in wrapped:
            each.keeps = model
        self._models_setup += 1
        if hasattr(module, "_fabric"):  # a LightningModule
            vars(module).update(_fabric=self, _fabric_optimizers=wrapped)
            if module not in self._callbacks:
                self._callbacks.append(module)
        return wrappers.wrap_module(bridge, model), wrapped

    @_for_our_strategies
    def setup_optimizers(self, *optimizers: Optimizer) -> Any:
        """Add optimizers to the models that are set up, under any strategy."""
        self._validate_launched()
        if not optimizers:
            raise ValueError("`setup_optimizers` requires at least one optimizer as input.")
        self._refuse_wrapped("setup_optimizers", *optimizers)
        bridge = self._bridge
        wrapped = [wrappers.wrap_optimizer(bridge, bridge.setup_optimizer(one), self._callbacks) for one in optimizers]
        return wrapped[0] if len(wrapped) == 1 else tuple(wrapped)

    def _refuse_wrapped(self, method: str, *given: object) -> None:
        for each in filter(self._bridge.namespace.fabric("wrappers").is_wrapped, given):
            kind = "A model" if isinstance(each, nn.Module) else "An optimizer"
            raise ValueError(f"{kind} should be passed only once to the `{method}` method.")

    @_for_our_strategies
    def _setup_dataloader(
        self, dataloader: DataLoader[Any], use_distributed_sampler: bool = True, move_to_device: bool = True
    ) -> Any:
        if not use_distributed_sampler:  # then one rank alone may set it up and read it
            return super()._setup_dataloader(dataloader, False, move_to_device)
        bridge, device = self._bridge, self.device if move_to_device else None
        bridge.namespace.fabric("utilities.data")._auto_add_worker_init_fn(dataloader, bridge.core.data_replica[0])
        kind = derived(wrappers.FabricDataLoader, bridge.namespace.fabric("wrappers")._FabricDataLoader)
        return kind(bridge.split(dataloader, device), device)

    @_for_our_strategies
    def backward(self, tensor: Tensor, *args: Any, model: nn.Module | None = None, **kwargs: Any) -> None:
        """In place of ``loss.backward()``. ``mean_over=n`` says how many items the loss is a mean of."""
        self._bridge.backward(tensor, model, *args, **kwargs)

    @_for_our_strategies
    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> AbstractContextManager[None]:
        """Around forward and backward: add to the gradients without reducing them."""
        if not self._bridge.namespace.fabric("wrappers").is_wrapped(module):
            return super().no_backward_sync(cast(Any, module), enabled)  # which refuses it
        return self._bridge.core.accumulate(enabled)

    @_for_our_strategies
    def rank_zero_first(self, local: bool = False) -> Any:
        """Rank 0, or with ``local`` each node's first rank, runs the block first. If it fails, all ranks raise."""
        return rank_zero_first(per_node=local) if self.world_size > 1 else nullcontext()

    @_for_our_strategies
    def _wrap_and_launch(self, to_run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        bridge = self._bridge
        if to_run is not bridge.namespace.fabric("fabric")._do_nothing:
            self._launched = True
            return bridge.launcher.launch(bridge.run, to_run, *args, **kwargs)
        bridge.launcher.join()
        self._launched = True
        return None

    @_for_our_strategies
    def _validate_launched(self) -> None:
        launcher = self._bridge.launcher
        if not (self._launched or launcher.is_implicit):
            super()._validate_launched()
        if launcher.can_join or not self._launched:
            launcher.join()


def construct(
    fabric: Any,
    stock_init: Callable[..., None],
    flags: Mapping[str, Any],
    options: Mapping[str, Any],
    overrides: Mapping[str, Any],
) -> None:
    """In place of Fabric's constructor, whose connector would refuse FSDP on a CPU and every name of ours."""
    namespace = FabricNamespace.of(type(fabric))
    bridge = connect_fabric(namespace, flags, options, overrides)
    if not isinstance(bridge, FabricBridge):
        stock_init(fabric, **bridge)
        return
    if not isinstance(fabric, Adapter):
        # After register(), other people's code names the class, and its subclasses call super().setup().
        stock = namespace.fabric("fabric").Fabric
        bases: tuple[Any, ...] = (Adapter, stock) if type(fabric) is stock else (type(fabric), Adapter, stock)
        fabric.__class__ = derived(*bases)
    parts = {"strategy": bridge, "accelerator": bridge.accelerator, "precision": bridge.precision}
    fabric._connector = SimpleNamespace(**parts, cluster_environment=bridge.cluster_environment)
    fabric._strategy, fabric._accelerator, fabric._precision = parts.values()
    fabric._callbacks = fabric._configure_callbacks(flags["callbacks"])
    loggers = [] if flags["loggers"] is None else flags["loggers"]
    fabric._loggers = loggers if isinstance(loggers, list) else [loggers]
    fabric._models_setup, fabric._launched = 0, namespace.fabric("connector")._is_using_cli()
    fabric._prepare_run_method()
    if fabric._launched:  # by `fabric run`
        bridge.launcher.join()
