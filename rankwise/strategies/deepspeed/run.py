"""One life of a ZeRO engine: from taking over a model until handing it back."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.checkpoints.state import TrainingState, place_moments
from rankwise.collectives import Collective
from rankwise.errors import ConfigurationError
from rankwise.precision import Precision
from rankwise.strategies.deepspeed import compat, empty_guard, mixed
from rankwise.strategies.deepspeed.building import make_sharder, whole_shape
from rankwise.strategies.deepspeed.config_file import Config
from rankwise.strategies.deepspeed.filling import engine_config
from rankwise.strategies.deepspeed.gradients import ZeroGradients
from rankwise.strategies.deepspeed.partitions import FlatPartitions, ParameterPartitions
from rankwise.strategies.deepspeed.proxy_optimizer import ProxyOptimizer
from rankwise.strategies.deepspeed.settings import Settings
from rankwise.strategies.deepspeed.state import ZeroState
from rankwise.strategies.deepspeed.weights import Weights
from rankwise.strategies.gradients import parameters_of
from rankwise.strategies.mapped_weights import weights_on_cpu
from rankwise.strategies.parameter_classes import restore_classes
from rankwise.strategies.placement import share_timeout
from rankwise.strategies.redirect import call_as_forward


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
        trained = [] if optimizer is None else _trained_parameters(optimizer, names)
        narrowed = None if settings.get("torch_autocast.enabled") else precision.autocast
        dtype = narrowed or _common_dtype(trained or list(names), names, strict=bool(trained))
        elements = sum(whole_shape(parameter).numel() + collective.size for parameter in names)
        self.config = engine_config(settings, dtype, elements=elements) | sizes
        if not precision.scale_loss:
            self.config["fp16"]["loss_scale"] = settings.get("fp16.loss_scale") or 1

        self._weights = Weights(module, collective)
        sharder = make_sharder(deepspeed, self.config) if self._stage == 3 else None
        self._weights.load_from_module(narrowed, sharder)
        if sharder is not None and sharder.mem_efficient_linear:
            sharder._enable_mem_efficient_linear()
        self.proxy = ProxyOptimizer(optimizer, trained, collective) if optimizer is not None else None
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
        if self._stage == 3:
            offload = getattr(self.engine.optimizer, "parameter_offload", self.engine.optimizer)
            self._ignore_within_steps(offload.get_param_coordinator(), "reset_step")
        self._hooks = mixed.widen_norms(module) if narrowed else []

        partitions = self.gradients = None
        if self.proxy is not None:
            partitions = (ParameterPartitions if self._stage == 3 else FlatPartitions)(self.engine, collective)
            self.gradients = ZeroGradients(partitions, names, collective, self._stage)
            self.proxy.bind(partitions, self.gradients)
        self._weights.bind(self.engine, partitions)
        self.state = ZeroState(module, self._weights, self.proxy, self.gradients)
        if self._stage == 3:
            empty_guard.install(module)

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed's work around a forward pass is in hooks on the module. The engine's own would end autocast."""
        module = self._module

        def step() -> tuple[Any]:
            self._in_step = True
            try:
                return (function(*args, **kwargs),)  # stage 3 fails on a bare number, string or array
            finally:
                self._in_step = False

        with self._precision.computing(self._collective.device):
            if function is module or self._in_step:
                return function(*args, **kwargs)
            return call_as_forward(module, module, step)[0]

    def _ignore_within_steps(self, owner: Any, name: str) -> None:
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

    def step(self, options: dict[str, Any]) -> None:
        assert self.gradients is not None and self.proxy is not None
        if self.gradients.pending:
            self.gradients.expose(False)
            self._weights.adopt_edits()
            self.proxy.step_options = options
            self.engine.step()
        self.gradients.clear()

    def end(self, *, communicate: bool, fits_one_rank: bool) -> TrainingState:
        """Leave ordinary parameters, and return the state that can still be saved. Whole, they may fit only the CPU."""
        module, proxy = self._module, self.proxy
        if self.gradients is not None:
            self.gradients.close()
        restore_classes(module.parameters())
        values = {}
        # Before destroy(), after which DeepSpeed's copies can no longer be read.
        if communicate:
            if self._stage == 3:
                self.engine.optimizer.empty_partition_cache()
            with weights_on_cpu(self._collective, mapped=self._stage == 3 and not fits_one_rank) as keep:
                values = self._weights.collect(keep)
        if proxy is not None:
            proxy.release(keep_moments=communicate)
        self.state.close()
        for hook in self._hooks:
            hook.remove()
        if self.engine is not None:
            self.engine.destroy()
        compat.clean_module(module)
        self._weights.restore_module(values)
        if proxy is None:
            return TrainingState(module)
        if communicate and not fits_one_rank:
            return ZeroState(module, None, proxy, None)
        for group in proxy.optimizer.param_groups if communicate else ():
            for parameter in filter(proxy.holds, group["params"]):
                if moments := proxy.read_moments(parameter):
                    like = torch.empty(0, dtype=torch.float32, device="cpu")
                    proxy.optimizer.state[parameter] = place_moments(moments, like, group)
        return TrainingState(module, [proxy.optimizer])


def _trained_parameters(optimizer: Optimizer, names: dict[Tensor, str]) -> list[Tensor]:
    given = {parameter for parameter in parameters_of(optimizer) if parameter.requires_grad}
    if strangers := [tuple(parameter.shape) for parameter in given if parameter not in names]:
        raise ConfigurationError(
            f"The optimizer holds tensors of shapes {strangers[:5]} that are not parameters of the model, and "
            "DeepSpeed shards only those. Make each an nn.Parameter of the model."
        )
    if not given:
        raise ConfigurationError(
            "No parameter in the optimizer requires a gradient, so DeepSpeed has nothing to train. Unfreeze one."
        )
    return [parameter for parameter in names if parameter in given]


def _common_dtype(parameters: list[Tensor], names: dict[Tensor, str], *, strict: bool) -> torch.dtype:
    examples = {parameter.dtype: names[parameter] for parameter in reversed(parameters)}
    if len(examples) == 1 and examples.keys() <= {torch.float32, torch.float16, torch.bfloat16}:
        return next(iter(examples))
    if not strict:
        return torch.float32
    found = ", ".join(f"{name} is {dtype}" for dtype, name in examples.items())
    raise ConfigurationError(
        f"DeepSpeed trains weights of one dtype, of 32 bits at most, but {found}. "
        "Call model.float(), or choose a precision such as 'bf16-mixed'."
    )
