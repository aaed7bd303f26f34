"""One life of a ZeRO engine: from taking over a model until handing it back."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.checkpoints.state import TrainingState
from rankwise.collectives import Collective
from rankwise.containers import copy_to_cpu
from rankwise.precision import Precision
from rankwise.strategies.deepspeed import compat, empty_guard, mixed
from rankwise.strategies.deepspeed.arrivals import Arrivals
from rankwise.strategies.deepspeed.building import make_sharder, whole_shape
from rankwise.strategies.deepspeed.config_file import Config
from rankwise.strategies.deepspeed.edits import Edits
from rankwise.strategies.deepspeed.filling import buffer_sizes, engine_config
from rankwise.strategies.deepspeed.gathering import Gathering
from rankwise.strategies.deepspeed.gradients import ZeroGradients
from rankwise.strategies.deepspeed.model_checks import advice_on_routes, common_dtype, trained_parameters
from rankwise.strategies.deepspeed.module_changes import ModuleChanges
from rankwise.strategies.deepspeed.optimizers import can_step_in_parts, step_guard
from rankwise.strategies.deepspeed.partitions import FlatPartitions, ParameterPartitions
from rankwise.strategies.deepspeed.proxy_optimizer import ProxyOptimizer
from rankwise.strategies.deepspeed.settings import ZERO, Settings
from rankwise.strategies.deepspeed.state import ZeroState
from rankwise.strategies.deepspeed.transport import use_shared_memory
from rankwise.strategies.deepspeed.weights import Weights
from rankwise.strategies.gradients import parameters_of
from rankwise.strategies.mapped_weights import weights_on_cpu
from rankwise.strategies.parameter_classes import restore_classes
from rankwise.strategies.placement import share_timeout
from rankwise.strategies.redirect import call_as_forward
from rankwise.strategies.routes import Routes, keep_in_lockstep


class ZeroRun:
    """Stages 1 to 3. Without an optimizer it serves evaluation, which at stages 1 and 2 needs no DeepSpeed engine."""

    def __init__(
        self,
        deepspeed: ModuleType,
        module: nn.Module,
        optimizer: Optimizer | None,
        *,
        settings: Settings,
        sizes: Config,
        precision: Precision,
        collective: Collective,
    ) -> None:
        self._module, self._precision, self._collective, self._stage = module, precision, collective, settings.stage
        names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
        trained = [] if optimizer is None else trained_parameters(optimizer, module, self._stage)
        narrowed = None if settings.get("torch_autocast.enabled") else precision.autocast
        dtype = narrowed or common_dtype(trained or list(names), names, strict=bool(trained))
        elements = sum(whole_shape(parameter).numel() + collective.size for parameter in names)
        buffers = buffer_sizes(elements, collective.size)
        if optimizer is not None and not can_step_in_parts(optimizer):
            del buffers["sub_group_size"]
        self.config = engine_config(settings, dtype, buffers=buffers) | sizes
        if not precision.scale_loss:
            self.config["fp16"]["loss_scale"] = settings.get("fp16.loss_scale") or 1

        changes = self._changes = ModuleChanges(module)
        routes = Routes(collective, advice_on_routes(self._stage))
        is_quantised = self._stage == 3 and settings.get(f"{ZERO}.zero_quantized_weights", False)
        self._weights = Weights(module, collective, gathers_lossily=is_quantised)
        sharder = make_sharder(deepspeed, self.config) if self._stage == 3 else None
        self._weights.load_from_module(narrowed, sharder)
        self._frees_weights_in_linear = sharder is not None and sharder.mem_efficient_linear
        if sharder is not None and self._frees_weights_in_linear:
            sharder._enable_mem_efficient_linear()
        self.proxy = None
        if optimizer is not None:
            self.proxy = ProxyOptimizer(optimizer, trained, collective, step_guard(settings, optimizer))
        arrivals = Arrivals(trained, names, routes, self._stage)
        self.engine: Any = None
        self._in_step = False
        if self.proxy is not None or self._stage == 3:
            self.engine = deepspeed.initialize(
                model=module, optimizer=self.proxy, config=self.config, dist_init_required=False
            )[0]
            self._ignore_within_steps(self.engine, "_forward_prologue")
            self._ignore_within_steps(self.engine, "_forward_epilogue")
        groups = deepspeed.utils.groups
        share_timeout(collective, [groups._ZERO_PARAM_INTRA_PARALLEL_GROUP, *groups._ALL_TO_ALL_GROUP.values()])
        self._gathering = self._take_over_gathering(routes) if self._stage == 3 else None
        if narrowed:
            mixed.widen_norms(module)

        partitions = self.gradients = None
        if self.proxy is not None:
            partitions = (ParameterPartitions if self._stage == 3 else FlatPartitions)(self.engine, collective)
            self.gradients = ZeroGradients(partitions, arrivals, collective, self._stage)
            self.proxy.bind(partitions, self.gradients)
        is_our_choice = "sub_group_size" in buffers and settings.get(f"{ZERO}.sub_group_size") is None
        self._chose_parts = is_our_choice and partitions is not None and len(partitions.blocks) > 1
        self._weights.bind(self._gathering, partitions)
        self._edits = Edits(names, self._weights, partitions, collective)
        self.state = ZeroState(module, self.proxy, self._weights, self.gradients, changes)
        changes.record()
        if self._stage == 3:
            changes.unhook_layers_without_parameters()
            empty_guard.install(module)
        self._leave_shared_memory = use_shared_memory(collective)

    def _take_over_gathering(self, routes: Routes) -> Gathering:
        module, offload = self._module, getattr(self.engine.optimizer, "parameter_offload", self.engine.optimizer)
        gathering = Gathering(offload, module, routes, self._collective)
        self._ignore_within_steps(offload.get_param_coordinator(), "reset_step")
        if self._collective.size > 1:
            keep_in_lockstep(module, generation=not gathering.can_help)
            for layer in module.modules():
                if callable(getattr(type(layer), "generate", None)) and "generate" not in vars(layer):
                    vars(layer)["generate"] = self._ending_together(gathering, layer.generate)
        return gathering

    def _ending_together(self, gathering: Gathering, generate: Any) -> Callable[..., Any]:
        """A ``generate`` that any hook can call, and after which all ranks are ready for the user's own collectives."""

        @wraps(generate)
        def together(*args: Any, **kwargs: Any) -> Any:
            if not self._in_step:
                return self.forward(together, *args, **kwargs)
            # Hugging Face's turns gradients off by itself.
            with gathering.running(
                evaluating=not torch.is_grad_enabled() or hasattr(generate.__self__, "generation_config")
            ):
                return generate(*args, **kwargs)

        return together

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed's work around a forward pass is in hooks on the module. The engine's own would end autocast."""
        module, gathering = self._module, self._gathering

        def step() -> tuple[Any]:
            self._in_step = True
            try:
                return (function(*args, **kwargs),)  # stage 3 fails on a bare number, string or array
            finally:
                self._in_step = False

        if self._frees_weights_in_linear and not torch.compiler.is_compiling():
            compat.replace_linear()  # releasing another model has put torch's back
        with self._precision.computing(self._collective.device):
            if self._in_step:
                return function(*args, **kwargs)
            with nullcontext() if gathering is None else gathering.running(evaluating=not torch.is_grad_enabled()):
                return module(*args, **kwargs) if function is module else call_as_forward(module, module, step)[0]

    def backward(self, loss: Tensor, differentiate: Callable[[Tensor], None], *, last: bool) -> None:
        assert self.gradients is not None
        with nullcontext() if self._gathering is None else self._gathering.differentiating(loss):
            self.gradients.backward(loss, differentiate, last=last)

    def _ignore_within_steps(self, owner: object, name: str) -> None:
        """DeepSpeed takes a step's own ``self(x)`` for a whole forward pass.

        Stage 3 would then stop prefetching, and for the rest of the step leave weights empty when they are read.
        """
        method = getattr(owner, name)
        setattr(owner, name, lambda *args: None if self._in_step else method(*args))

    def has_new_parameters(self) -> bool:
        """Whether fine-tuning has unfrozen, or added to the optimizer, something that DeepSpeed does not hold."""
        proxy = self.proxy
        return proxy is not None and any(
            parameter.requires_grad and not proxy.holds(parameter) for parameter in parameters_of(proxy.optimizer)
        )

    def needs_whole_steps(self) -> bool:
        """Whether the optimizer has gained a hook since we chose to step it in parts, and no step is under way."""
        if not self._chose_parts or self.proxy is None or self.gradients is None:
            return False
        return not (self.gradients.pending or can_step_in_parts(self.proxy.optimizer))

    def step(self, options: dict[str, Any], *, fuse: bool) -> None:
        assert self.gradients is not None and self.proxy is not None
        if self.gradients.pending:
            self.gradients.expose(False)
            self._edits.before_step(self._gathering)
            self.proxy.step_options, self.proxy.fuses = options, fuse
            self.engine.step()
            self._edits.after_step()
            if self._gathering is not None:
                self._gathering.gather_small()
        self.gradients.clear()

    def end(self, *, communicate: bool, whole_moments: bool) -> TrainingState:
        """Leave ordinary parameters, and return the state that can still be saved. Whole, they may fit only the CPU."""
        module, proxy = self._module, self.proxy
        self._leave_shared_memory()
        if self.gradients is not None:
            self.gradients.close()
        restore_classes(module.parameters())
        values = {}
        # Before destroy(), after which DeepSpeed's copies can no longer be read.
        if communicate:
            if self._gathering is not None:
                self._gathering.free_all()
            with weights_on_cpu(self._collective) if self._stage == 3 else nullcontext(copy_to_cpu) as keep:
                values = self._weights.collect(keep)
        if proxy is not None:
            proxy.release(keep_moments=communicate)
        self.state.close()
        if self.engine is not None:
            self.engine.destroy()
        self._changes.undo()
        compat.restore_linear()
        self._weights.restore_module(values)
        if proxy is None:
            return TrainingState(module)
        if communicate and not whole_moments:
            return ZeroState(module, proxy)
        state = TrainingState(module, [proxy.optimizer])
        if communicate:
            with weights_on_cpu(self._collective, leaving=state.checkpoint_bytes()) as keep:
                proxy.hand_back_moments(keep)
        return state
