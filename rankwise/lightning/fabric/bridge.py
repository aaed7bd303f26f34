"""Any rankwise strategy, in the shape that Fabric expects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from rankwise.checkpoints.files import PathLike
from rankwise.lightning.exceptions import as_lightnings_too
from rankwise.lightning.fabric.building import building
from rankwise.lightning.fabric.checkpoints import FabricCheckpoints, Filters
from rankwise.lightning.fabric.clipping import clip_by_norm
from rankwise.lightning.fabric.launcher import FabricLauncher
from rankwise.lightning.fabric.loaders import SplitLoader
from rankwise.lightning.fabric.models import FabricModels
from rankwise.lightning.fabric.precision import precision_for
from rankwise.lightning.internals.fabric.namespace import FabricNamespace
from rankwise.lightning.ranks import RankBridge
from rankwise.lightning.translation.connection import Connection
from rankwise.strategies import Strategy

T = TypeVar("T")


class FabricBridge(RankBridge):
    """``fabric.strategy``. Scripts branch on its class, so each subclass counts as one of Fabric's strategies."""

    namespace: FabricNamespace

    def __init__(self, connection: Connection, namespace: FabricNamespace) -> None:
        super().__init__(connection, namespace)
        core = self.core
        self.launcher = FabricLauncher(core, namespace, self.accelerator, connection.late_plan)
        self.models = FabricModels(core)
        self.precision = precision_for(core, self.models, namespace)
        self.checkpoints: FabricCheckpoints = FabricCheckpoints(core, namespace, connection.checkpoint_io)

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """The launched function, in a rank. By now ``auto_fit`` has chosen the engine."""
        self.__class__ = kind_for(self.core)
        self._register()
        return function(*args, **kwargs)

    # What a plain loop has, and Fabric does not.

    @property
    def should_stop(self) -> bool:
        """True on all ranks from the same step on, once one was signalled or has set this. Save and return then."""
        self.launcher.catch_signals()
        return self.core.should_stop

    @should_stop.setter
    def should_stop(self, stop: bool) -> None:
        self.core.should_stop = stop

    @property
    def is_accumulating(self) -> bool:
        """True during a batch after which ``global_batch_size`` waits for more rows."""
        return self.core.is_accumulating

    # Set-up.

    def setup_environment(self) -> None:
        self.launcher.join()

    def teardown(self) -> None:
        self.core.detach()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    @contextmanager
    def tensor_init_context(self) -> Iterator[None]:
        with self.root_device, self.core.precision.building():
            yield

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[None]:
        return building(self.core, self.namespace, empty=bool(empty_init))

    def module_sharded_context(self) -> AbstractContextManager[None]:
        return self.module_init_context()

    def module_to_device(self, module: nn.Module) -> None:
        held = {each for model in self.core.models.held for each in model.module.parameters()}
        if not any(each in held or each.is_meta for each in module.parameters()):  # those are the engine's to place
            module.to(self.root_device)

    def setup_module(self, module: nn.Module) -> nn.Module:
        return self.models.set_up(module, ()).handle

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self.models.add_optimizer(optimizer)
        return optimizer

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: LRScheduler | None = None
    ) -> tuple[nn.Module, list[Optimizer], LRScheduler | None]:
        return self.models.set_up(module, optimizers).handle, optimizers, scheduler

    # Data.

    def split(self, loader: DataLoader[Any], device: torch.device | None) -> SplitLoader:
        move: Callable[[Any], Any] = _unmoved if device is None else partial(self.batch_to_device, device=device)
        split = SplitLoader(self.core, self.models, loader, move)
        self.checkpoints.loaders.add(split.shown)
        return split

    def process_dataloader(self, dataloader: DataLoader[Any]) -> DataLoader[Any]:
        return dataloader

    def batch_to_device(self, batch: object, device: torch.device | None = None) -> Any:
        return self.namespace.fabric("utilities").move_data_to_device(batch, device or self.root_device)

    # The step.

    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        self.models.backward(tensor, *args, **kwargs)

    def optimizer_step(self, optimizer: Optimizer, **kwargs: Any) -> Any:
        return self.models.step(optimizer, **kwargs)

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float | str = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        if self.is_accumulating:
            return torch.zeros((), device=self.root_device)
        with self.models.using(optimizer) as own:
            return clip_by_norm(self.core, own, float(max_norm), float(norm_type), must_be_finite=error_if_nonfinite)

    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        if not self.is_accumulating:
            with self.models.using(optimizer) as own:
                self.core.stepper.clip(own, value=clip_val)

    all_reduce = RankBridge.reduce

    # Checkpoints.

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return self.checkpoints.state_of(module).weights()

    def load_module_state_dict(self, module: nn.Module, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        self.checkpoints.state_of(module).load_weights(state_dict, strict=strict)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        has_it = self.is_global_zero or not hasattr(optimizer, "consolidate_state_dict")
        return self.checkpoints.state_of(optimizer).optimizer_state(optimizer, keep=has_it)

    def save_checkpoint(
        self, path: PathLike, state: Mapping[str, Any], storage_options: object = None, filter: Filters | None = None
    ) -> None:
        with as_lightnings_too(self.namespace):
            self.checkpoints.save(path, state, storage_options, filter or {})

    def save_pretrained(self, path: PathLike, module: nn.Module | None = None, **options: Any) -> None:
        """Write the Hugging Face model that is set up, or its adapter. Call it on every rank."""
        self.core.save_pretrained(path, module, **options)

    def load_checkpoint(
        self,
        path: PathLike,
        state: nn.Module | Optimizer | dict[str, Any] | None = None,
        strict: bool = True,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        with as_lightnings_too(self.namespace):
            if isinstance(state, nn.Module | Optimizer):
                self.checkpoints.load_raw(path, state, strict, weights_only)
                return {}
            return self.checkpoints.load(path, {} if state is None else state, strict, weights_only)


def _unmoved(batch: T) -> T:
    return batch


class SingleDeviceBridge(FabricBridge):
    counts_as = "SingleDeviceStrategy"


class FSDPBridge(FabricBridge):
    counts_as = "FSDPStrategy"


class DeepSpeedBridge(FabricBridge):
    counts_as = "DeepSpeedStrategy"

    @property
    def config(self) -> Mapping[str, Any]:
        """Read-only: the strategy has checked its settings already."""
        return MappingProxyType(getattr(self.core, "config", {}))


class ModelParallelBridge(FabricBridge):
    counts_as = "ModelParallelStrategy"

    @contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with torch.device("meta") if empty_init else nullcontext(), self.core.precision.building():
            yield


class XLABridge(FabricBridge):
    counts_as = "XLAStrategy"


class ParallelBridge(FabricBridge):
    counts_as = "DDPStrategy"


def kind_for(core: Strategy) -> type[FabricBridge]:
    kinds = {"fsdp": FSDPBridge, "deepspeed": DeepSpeedBridge, "model_parallel": ModelParallelBridge, "xla": XLABridge}
    return kinds.get(core.plan.distributed_type, ParallelBridge) if core.needs.several_devices else SingleDeviceBridge
