"""Any rankwise strategy, in the shape that Lightning's loops expect."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.checkpoints.files import PathLike
from rankwise.containers import to_device
from rankwise.data.counts import labels_in
from rankwise.errors import ConfigurationError
from rankwise.lightning.checkpoints import Checkpoints
from rankwise.lightning.environment import require_unchanged
from rankwise.lightning.exceptions import as_lightnings_too
from rankwise.lightning.internals.adjustments import Adjustments
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.optimization import optimizers as stock
from rankwise.lightning.internals.optimization.gradients import GradientHooks
from rankwise.lightning.internals.optimization.losses import ReturnedLoss
from rankwise.lightning.internals.stock_types import LightningModule, LightningOptimizer, LRSchedulerConfig, Trainer
from rankwise.lightning.launcher import TrainerLauncher
from rankwise.lightning.precision import PrecisionBridge, precision_plugin_for
from rankwise.lightning.ranks import RankBridge
from rankwise.lightning.translation.connection import Connection

T = TypeVar("T")


class Bridge(RankBridge):
    """``trainer.strategy``. It adapts the rankwise strategy in ``core``, and never asks which engine that is."""

    handles_gradient_accumulation = False
    lightning_restore_optimizer = True
    restore_checkpoint_after_setup = False
    adjustments = Adjustments()  # set during one of the Trainer's calls

    def __init__(self, connection: Connection, namespace: Namespace) -> None:
        super().__init__(connection, namespace)
        core = self.core
        self._hooks = GradientHooks(namespace, core)
        self.returned_loss = ReturnedLoss(core)
        self._while_attached = ExitStack()
        self._precision_plugin = precision_plugin_for(core, namespace, connection.precision)
        self.checkpoints: Checkpoints = Checkpoints(core, namespace, connection.checkpoint_io)
        self.launcher = TrainerLauncher(
            core, namespace, self.checkpoints, self.returned_loss, self.cluster_environment, connection.late_plan
        )
        self.lr_scheduler_configs: list[LRSchedulerConfig] = []
        self._lightning_module: LightningModule | None = None
        self._optimizers: list[Optimizer] = []
        self._lightning_optimizers: list[LightningOptimizer] = []
        self._failed = False

    def __getstate__(self) -> dict[str, object]:
        state = vars(self) | {"_lightning_optimizers": [], "_while_attached": ExitStack()}
        if self.core.attached and self.core.needs.partitions_state:  # these hold the engine's shards and hooks
            state.update(_lightning_module=None, _optimizers=[], lr_scheduler_configs=[])
        return state

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self.optimizers = self._optimizers

    @property
    def precision_plugin(self) -> PrecisionBridge:
        return self._precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: object) -> None:
        require_unchanged(self.namespace, "precision_plugin", plugin, self._precision_plugin, "plugins=")

    # Model and optimizers.

    @property
    def lightning_module(self) -> LightningModule | None:
        return self._lightning_module

    @property
    def _module(self) -> LightningModule:
        return cast(LightningModule, self._lightning_module)

    @property
    def model(self) -> nn.Module | None:
        return self.core.wrapper if self.core.attached else self._lightning_module

    @model.setter
    def model(self, model: nn.Module) -> None:
        if self.core.attached:
            self.core.wrapper = model

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers
        self._lightning_optimizers = [stock.wrap_optimizer(self.namespace, each, self) for each in optimizers]

    def connect(self, model: LightningModule) -> None:
        self._lightning_module = model
        self._failed = False

    def setup_environment(self) -> None:
        """A launch does this. Libraries that set up by hand count on it to join ranks that are running already."""
        if self.plan.launcher == "external" and not self.core.joined:
            self.launcher.launch(lambda: None)

    setup_distributed = setup_environment

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # Ranks that start later get a copy of the model, so their caller must leave its devices unopened.
        is_rank = self.core.joined or self.core.make_launcher().caller_is_rank
        device = self.core.device_as_default(building=False) if is_rank else nullcontext()
        with self.namespace.empty_init(bool(empty_init)), device, self.core.precision.building():
            yield

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        with self.core.device_as_default(building=True), self.core.building():
            yield

    def setup(self, trainer: Trainer) -> None:
        module = self._module
        workload = stock.workload_of(trainer, module, self.core.context)
        self.accelerator.setup(trainer)
        self._while_attached.close()
        self.core.attach(module, lambda: self._configure_optimizers() if workload.training else [], workload)
        self._while_attached.enter_context(self.returned_loss.watching())
        if workload.training:
            self.optimizers = self.core.optimizers
            if self.core.schedulers and self.lr_scheduler_configs:
                raise ConfigurationError(
                    "Both configure_optimizers and the strategy's config define a learning-rate scheduler. Keep one."
                )
            config = self.namespace.module("utilities.types").LRSchedulerConfig
            self.lr_scheduler_configs += [config(scheduler, interval="step") for scheduler in self.core.schedulers]
        stock.report_device(self.namespace, module, self.root_device)
        self.checkpoints.after_setup()

    def _configure_optimizers(self) -> list[Optimizer]:
        module, optional = self._module, self.core.provides_optimizer
        stock.report_device(self.namespace, module, self.root_device)
        optimizers, self.lr_scheduler_configs = stock.configure_optimizers(self.namespace, module, optional=optional)
        self._place_state(optimizers)
        return optimizers

    def _place_state(self, optimizers: list[Optimizer]) -> None:
        if not self.core.needs.partitions_state:  # such an engine places it, and whole it may not fit the device
            stock.move_state(self.namespace, optimizers, self.root_device)

    def setup_optimizers(self, trainer: Trainer) -> None:
        """The Tuner calls this to start again with fresh optimizers."""
        self.setup(trainer)

    def _reset_optimizers_and_schedulers(self) -> None:
        self.optimizers, self.lr_scheduler_configs = [], []

    def model_to_device(self) -> None:
        if not (self.core.attached and self.core.needs.partitions_state):
            self._module.to(self.root_device)

    def on_exception(self, exception: BaseException) -> None:
        self._failed = True

    def teardown(self) -> None:
        self._while_attached.close()
        self.checkpoints.before_release(failed=self._failed)
        self.core.detach(failed=self._failed)
        # After a failure among several ranks, a copy would wait behind a collective that never ends.
        if self._lightning_module is not None and (not self._failed or self.world_size == 1):
            with suppress(Exception) if self._failed else nullcontext():  # never in place of the first cause
                stock.move_to_cpu(self.namespace, self._lightning_module, self.optimizers)
        self.accelerator.teardown()

    # Steps.

    def process_dataloader(self, dataloader: object) -> object:
        loaders = self.adjustments.loaders
        return dataloader if loaders is None else loaders.process(dataloader)

    def batch_to_device(self, batch: object, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        device = device or self.root_device
        if self._lightning_module is None:
            return to_device(batch, device)
        share = self.core.take_share(batch) if self.core.attached else batch
        self.core.feed.labels = labels_in(share) if self.core.attached and self.core.workload.training else None
        return stock.transfer_batch(self._lightning_module, share, device, dataloader_idx)

    def _step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = getattr(self._module, name)
        step_end = getattr(self._module, f"{name}_end", _whole_batch if name == "predict_step" else None)

        def whole_step(*args: Any, **kwargs: Any) -> Any:
            return self.core.finish_step(step(*args, **kwargs), step_end)

        run = self.returned_loss.run if name == "training_step" else self.core.forward
        return run(whole_step, *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self.core.attached:
            self.core.checks.adopt_changes(self._optimizers)
        return self._step("training_step", args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("validation_step", args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("test_step", args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("predict_step", args, kwargs)

    def block_backward_sync(self) -> AbstractContextManager[None]:
        return self.core.accumulate()

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        module = self._module
        self._hooks.call(module, "on_before_backward", closure_loss)
        self.core.stepper.backward(
            closure_loss,
            lambda loss: module.backward(loss, *args, **kwargs),
            mean_over=kwargs.pop("mean_over", self.returned_loss.mean_over),
            divided_by=module.trainer.accumulate_grad_batches,
            is_rebuilt=self.returned_loss.is_rebuilt,
            any_rank=self.adjustments.before_backward,
        )
        self._hooks.after_backward(module)
        return closure_loss.detach()

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: nn.Module | None = None, **kwargs: Any
    ) -> Any:
        module = self._module
        return self.core.stepper.update(
            optimizer, closure, lambda: self._hooks.before_step(module, optimizer), **kwargs
        )

    # Checkpoints.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.checkpoints.weights(self._module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self.checkpoints.optimizer_state(self._module, stock.unwrap_optimizer(self.namespace, optimizer))

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: object = None) -> None:
        with as_lightnings_too(self.namespace):
            self.checkpoints.save(checkpoint, filepath, storage_options, has_optimizers=bool(self.optimizers))

    def save_pretrained(self, path: PathLike, module: torch.nn.Module | None = None, **options: Any) -> None:
        """Write the Hugging Face model in the LightningModule, or its adapter. Call it on every rank."""
        self.core.save_pretrained(path, self._lightning_module if module is None else module, **options)

    def remove_checkpoint(self, filepath: PathLike) -> None:
        self.checkpoints.remove(filepath)

    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        with as_lightnings_too(self.namespace):
            return self.checkpoints.load(checkpoint_path, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self.checkpoints.load_weights(self._module, checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self.checkpoints.load_optimizers(self._module, self.optimizers, checkpoint)
        self._place_state(self.optimizers)  # torch moves only what is filed under a parameter

    def _no_hook(self, *args: object, **kwargs: object) -> None:
        """Lightning calls these on every strategy. What we need at those points, ``internals`` installs."""

    on_train_start = on_train_end = on_train_batch_start = post_training_step = _no_hook
    on_validation_start = on_validation_end = on_test_start = on_test_end = _no_hook
    on_predict_start = on_predict_end = pre_backward = post_backward = _no_hook


def _whole_batch(outputs: T) -> T:
    """Stands in for ``predict_step_end``, so that ranks which split a batch join their predictions."""
    return outputs


class SingleDeviceBridge(Bridge):
    counts_as = "SingleDeviceStrategy"


class ParallelBridge(Bridge):
    counts_as = "DDPStrategy"  # libraries test for that, and silently stop synchronising when it is false
