"""The DeepSpeed strategy."""

from __future__ import annotations

import gc
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.checkpoints import storage
from rankwise.checkpoints.state import TrainingState
from rankwise.errors import ConfigurationError, suggest
from rankwise.options import Options
from rankwise.plan import Plan
from rankwise.precision import Precision
from rankwise.strategies import replicas
from rankwise.strategies.base import Strategy
from rankwise.strategies.deepspeed import checks, filling, library, mixed, model_checks, optimizers
from rankwise.strategies.deepspeed.building import DefaultDevice, as_if_whole, make_sharder
from rankwise.strategies.deepspeed.gradients import ZeroGradients
from rankwise.strategies.deepspeed.run import ZeroRun
from rankwise.strategies.deepspeed.settings import (
    ARGUMENTS,
    OFFLOAD_OPTIMIZER,
    OFFLOAD_PARAMETERS,
    ZERO,
    gather_settings,
)
from rankwise.strategies.engine import MakeOptimizers
from rankwise.strategies.gradients import Gradients, used_on_any_rank
from rankwise.strategies.mapped_building import weights_in_files
from rankwise.strategies.needs import Needs, Package, Workload
from rankwise.strategies.placement import move_all_but_parameters


class DeepSpeed(Strategy):
    """DeepSpeed's ZeRO: stage 1 shards optimizer state, stage 2 gradients too, and stage 3 parameters too.

    Args:
        stage: By default the config's, or else 2. Stage 0 shards nothing.
        config: A DeepSpeed config, or the path of one in JSON. By default, ``PL_DEEPSPEED_CONFIG_PATH``.
        remote_device: Where stage 3 keeps the shards while ``configure_model`` runs: "cpu", "nvme" or None.
        logging_level: Of DeepSpeed's own logger.
        logging_batch_size_per_gpu: The batch size in DeepSpeed's reports, where the loader does not tell it.
        load_full_weights: Has no effect: checkpoints always hold full weights.
        exclude_frozen_parameters: Must be False, for the same reason.
        **options: The other arguments of Lightning's ``DeepSpeedStrategy``, such as ``offload_optimizer``, and the
            options of every strategy. They add to the config, and may not contradict it.
    """

    needs = Needs(
        distributed_type="deepspeed",
        plugin_accelerators=False,
        packages=(Package(name="deepspeed", minimum="0.20.3", install="pip install 'rankwise[deepspeed]'"),),
        several_optimizers=False,
        fuses_shards=True,
    )
    _run: ZeroRun | None = None
    _reducer: Any = None

    def __init__(
        self,
        *,
        stage: int | None = None,
        config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        remote_device: str | None = None,
        logging_level: int = logging.WARNING,
        logging_batch_size_per_gpu: int | str = "auto",
        load_full_weights: bool = True,
        exclude_frozen_parameters: bool = False,
        **options: Any,
    ) -> None:
        if exclude_frozen_parameters:
            raise ConfigurationError(
                "exclude_frozen_parameters=True is not supported: checkpoints hold the whole model, so that any "
                "strategy can load them. Drop it, and remove those entries in on_save_checkpoint."
            )
        if remote_device not in (None, "none", "cpu", "nvme"):
            raise ConfigurationError(f"remote_device={remote_device!r} is not known. Pass 'cpu', 'nvme' or None.")
        if logging_batch_size_per_gpu != "auto" and not (
            type(logging_batch_size_per_gpu) is int and logging_batch_size_per_gpu > 0
        ):
            raise ConfigurationError(
                f"logging_batch_size_per_gpu={logging_batch_size_per_gpu!r} is no batch size. Pass one, or 'auto'."
            )
        known = {*ARGUMENTS, *(option.name for option in fields(Options)), "config", "remote_device", "logging_level"}
        for name in sorted(options.keys() - known):
            raise ConfigurationError(f"DeepSpeed({name}=...) is not a known option. {suggest(name, known)}")
        arguments = {name: options.pop(name) for name in ARGUMENTS & options.keys()} | {"stage": stage}
        super().__init__(**options)
        self._settings = settings = gather_settings(config, arguments, os.environ)
        checks.check_settings(settings)
        optimizers.check_blocks(settings)
        self._remote_device = remote_device
        self._logging_level = logging_level
        self._logged_batch_size = logging_batch_size_per_gpu if isinstance(logging_batch_size_per_gpu, int) else None
        self.stage = settings.stage
        self.config = settings.config
        """The config that the arguments add up to. From set-up on, with its "auto" values filled in."""
        self.provides_optimizer = settings.get("optimizer") is not None
        self.needs = replace(
            self.needs,
            partitions_state=self.stage > 0,
            forward_communicates=self.stage == 3,
            inference_mode=self.stage < 3,
        )

    # Before any process starts.

    def check(self, plan: Plan) -> None:
        settings = self._settings
        checks.check_plan(settings, plan)
        mixed.check_scaling(settings, plan.parts.precision)
        # Importing DeepSpeed may start CUDA, which a process that is about to fork must not.
        if not (plan.accelerator == "cuda" and plan.launcher == "fork"):
            self._validate_config(plan)

    def _validate_config(self, plan: Plan) -> None:
        if self._settings.is_users:
            config = filling.engine_config(self._settings, plan.parts.precision.compute_dtype)
            library.validate(self._settings, config, plan.accelerator)
            optimizers.check_scheduler_arguments(self._settings)

    def check_workload(self, workload: Workload) -> None:
        super().check_workload(workload)
        checks.check_loop(self._settings, workload, self.plan.options.global_batch_size)

    def notes(self) -> dict[str, str]:
        settings = self._settings
        facts = [f"stage {self.stage}"]
        for what, section in (("optimizer", OFFLOAD_OPTIMIZER), ("parameters", OFFLOAD_PARAMETERS)):
            if device := settings.offload_device(section):
                facts.append(f"{what} offloaded to {device}")
        if self.stage == 1 and settings.get(f"{ZERO}.overlap_comm"):
            facts.append("overlap_comm applies from stage 2 on")
        return {"ZeRO": ", ".join(facts)}

    def _make_scaler(self) -> object:
        return mixed.make_scaler(self._settings, self.precision, self.device)

    # Set-up and release.

    def _deepspeed(self) -> AbstractContextManager[ModuleType]:
        return library.joined(self.device, self._logging_level)

    @contextmanager
    def building(self) -> Iterator[None]:
        if self.stage < 3:
            yield
            return
        config = filling.engine_config(self._settings, torch.float32)  # float32, so that masters start unrounded
        offloaded = self._settings.offload_device(OFFLOAD_PARAMETERS) or self._remote_device not in (None, "none")
        config[ZERO] |= {"memory_efficient_linear": False, "offload_param": {"device": "cpu"} if offloaded else None}
        with self._deepspeed() as deepspeed:
            sharder = make_sharder(deepspeed, config)
        with weights_in_files(), as_if_whole(self.device), sharder:
            yield

    def device_as_default(self, *, building: bool) -> AbstractContextManager[object]:
        if self.stage == 3 and building and self.device.type != "cpu":  # each layer is sharded as soon as it exists
            return DefaultDevice(self.device)
        return super().device_as_default(building=building)

    def prepare(self, module: nn.Module, make_optimizers: MakeOptimizers) -> None:
        settings, workload = self._settings, self.workload
        self._run = self._reducer = None  # a copy of a strategy at work has the original's
        with self._deepspeed() as deepspeed:
            if self.plan.accelerator == "cuda" and self.plan.launcher == "fork":
                self._validate_config(self.plan)
            deepspeed.checkpointing.configure(None, deepspeed_config=filling.engine_config(settings, torch.float32))
            model_checks.check_module(deepspeed, module)
        with weights_in_files() if self.stage == 3 else nullcontext(), as_if_whole(self.device):
            if self.precision.dtype is not None:
                _convert(module, self.precision.dtype)
            if not self.stage:
                module.to(self.device)
            self.optimizers = make_optimizers()
            if workload.training:
                self.optimizers = optimizers.choose_optimizer(settings, self.optimizers, module.parameters())
        self._sizes = {}
        if self.optimizers:
            if self.stage:
                optimizers.check_shardable(settings, self.optimizers[0])
            self.schedulers = optimizers.build_schedulers(settings, self.optimizers[0], workload.total_steps)
            self._sizes = filling.batch_sizes(
                settings,
                loader=self._logged_batch_size or workload.batch_size(),
                accumulation=workload.accumulation or 1,
                ranks=self.world_size,
                is_derived=self.plan.options.global_batch_size is not None,
            )
        self._start(module)

    def _start(self, module: nn.Module) -> None:
        optimizer = next(iter(self.optimizers), None)
        has_parameters = any(True for _ in module.parameters())
        # Evaluation at stages 1 and 2 keeps the 16-bit weights of training: those of 32 bits may not fit the device.
        is_narrowed = self.precision.autocast is not None
        if has_parameters and (self.stage == 3 or (self.stage and (optimizer is not None or is_narrowed))):
            move_all_but_parameters(module, self.device)
            replicas.broadcast_tensors(self.collective, list(module.buffers()))
            with self._deepspeed() as deepspeed:
                self._run = run = ZeroRun(
                    deepspeed,
                    module,
                    optimizer,
                    settings=self._settings,
                    sizes=self._sizes,
                    precision=self.precision,
                    collective=self.collective,
                )
            self.wrapper, self.state, self.config = module if run.engine is None else run.engine, run.state, run.config
            self.gradients = run.gradients or Gradients()
            if self.scaler is not None and optimizer is not None:
                self.scaler.bind(run.engine.optimizer.loss_scaler)
            return
        # Nothing is sharded at stage 0, nor at stages 1 and 2 without an optimizer, where DeepSpeed refuses to start.
        module.to(self.device)
        self.wrapper, self.state = self.wrap(module), TrainingState(module, self.optimizers)
        if optimizer is not None:
            self.config = filling.engine_config(self._settings, torch.float32) | self._sizes
            with self._deepspeed() as deepspeed:
                self._reducer = deepspeed.initialize(model=module, config=self.config, dist_init_required=False)[0]
            self._reducer.set_gradient_accumulation_boundary(True)

    def release(self, *, failed: bool) -> None:
        if self._reducer is not None:
            self._reducer.destroy()
            self._reducer = None
        if self._run is not None:
            communicate = self.collective.is_open and (not failed or self.world_size == 1)
            self._stop(communicate=communicate, whole_moments=not storage.is_sharded(self.context))
            if communicate:
                self.module.cpu()

    def _stop(self, *, communicate: bool, whole_moments: bool) -> None:
        run, self._run = self._run, None
        assert run is not None
        if self.scaler is not None and run.proxy is not None:
            self.scaler.bind(None)
        self.state = run.end(communicate=communicate, whole_moments=whole_moments)
        self.wrapper, self.gradients = self.module, Gradients()

    # The step.

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._run is None:
            return super().forward(function, *args, **kwargs)
        if torch.is_grad_enabled() and (self._run.has_new_parameters() or self._run.needs_whole_steps()):
            self._restart()
        return self._run.forward(function, *args, **kwargs)

    def _restart(self) -> None:
        if isinstance(self.gradients, ZeroGradients) and self.gradients.pending:
            raise ConfigurationError(
                "Parameters were unfrozen between the backward passes of one step. DeepSpeed has to shard the model "
                "again for them, so unfreeze them right after an optimizer step."
            )
        self._stop(communicate=True, whole_moments=True)
        gc.collect()  # or the old engine's buffers would stay on the device beside the new one's
        self._start(self.module)

    def run_backward(self, loss: Tensor, differentiate: Callable[[Tensor], None]) -> None:
        if self._run is not None and self._run.gradients is not None:
            self._run.backward(loss, differentiate, last=self.syncing)
        else:
            super().run_backward(loss, differentiate)

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        if self._reducer is None:
            return
        own: list[Tensor] = list(self.module.parameters())
        used = used_on_any_rank(self.collective, own)
        self._reducer.allreduce_gradients()
        for parameter in set(own).difference(used):
            parameter.grad = None  # DeepSpeed filled in zeros

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        if isinstance(self.gradients, ZeroGradients):
            self.gradients.finish()  # DeepSpeed unscales them in its step
        else:
            super().unscale_gradients(optimizer)
        self._clipped_by_norm = False

    def clip_gradients(self, optimizer: Optimizer, *, norm: float | None, value: float | None) -> None:
        if norm is not None:
            self._settings.agree("gradient_clipping", norm, f"the loop clips at {norm}")
            self._clipped_by_norm = True
        super().clip_gradients(optimizer, norm=norm, value=value)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        def clipped() -> Any:
            loss = closure()
            if not self._clipped_by_norm and (limit := self._settings.get("gradient_clipping")):
                self.clip_gradients(optimizer, norm=limit, value=None)
            return loss

        if self._run is None:
            return super().optimizer_step(optimizer, clipped, **kwargs)
        loss = clipped()
        self._run.step(kwargs, fuse=self.plan.fused_optimizer)
        return loss


def _convert(module: nn.Module, dtype: torch.dtype) -> None:
    """``module.to(dtype)``, which gathers sharded weights one by one, unless all are right already."""
    tensors = (*module.parameters(), *module.buffers())
    if any(tensor.is_floating_point() and tensor.dtype is not dtype for tensor in tensors):
        Precision(str(dtype), dtype=dtype).convert_module(module)  # which leaves complex tensors alone
