"""Models and optimizers that ZeRO cannot train, and what to tell their users."""

from __future__ import annotations

from types import ModuleType

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise.errors import ConfigurationError
from rankwise.strategies.deepspeed.arrivals import sparse_gradient_error
from rankwise.strategies.gradients import parameters_of


def check_module(deepspeed: ModuleType, module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ConfigurationError(
                f"The parameter {name} has no values yet (it is lazy, or on the meta device), so DeepSpeed cannot "
                "shard it. Give it its size and values in configure_model."
            )
    for name, layer in module.named_modules():
        if isinstance(layer, deepspeed.moe.layer.MoE | deepspeed.PipelineModule):
            raise ConfigurationError(
                f"{name or 'The model'} is a {type(layer).__name__}, whose weights differ between ranks. rankwise "
                "drives DeepSpeed for data parallelism only: use ordinary layers."
            )


def trained_parameters(optimizer: Optimizer, module: nn.Module, stage: int) -> list[Tensor]:
    names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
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
    trained = [parameter for parameter in names if parameter in given]
    for parameter in filter(Tensor.is_complex, trained):
        raise ConfigurationError(
            f"{names[parameter]} is complex, and DeepSpeed's master weights are float32. Store it as real numbers and "
            "use torch.view_as_complex in forward, or use strategy='ddp'."
        )
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse and layer.weight in given:
            raise sparse_gradient_error(names[layer.weight], stage)
    return trained


def common_dtype(parameters: list[Tensor], names: dict[Tensor, str], *, strict: bool) -> torch.dtype:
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


def advice_on_routes(stage: int) -> str:
    instead = "or use strategy='deepspeed_stage_1' or 'ddp_find_unused_parameters_true'."
    if stage < 3:
        return f"ZeRO stage 2 would mix their gradients up. Have the loss use the same layers on every rank, {instead}"
    return (
        "ZeRO stage 3 gathers and reduces each layer on all ranks at once. Have the loss use the same layers on every "
        "rank (to skip a batch, run the model and then return None), "
        f"name the block that chooses among them in the config's zero_optimization.leaf_module.names, {instead}"
    )
