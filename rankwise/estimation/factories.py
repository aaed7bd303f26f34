"""``rankwise.estimate``."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from rankwise.connector import Flags
from rankwise.containers import map_tensors, tensors_in
from rankwise.data import randomness
from rankwise.errors import ConfigurationError
from rankwise.estimation.job import Variation
from rankwise.estimation.libraries import without_weights
from rankwise.estimation.recording import Trace
from rankwise.estimation.rehearsal import Rehearsal
from rankwise.estimation.report import Estimate, gpus_here, job_for, report
from rankwise.estimation.weightless import Weightless
from rankwise.options import memory_in_bytes
from rankwise.precision import Precision
from rankwise.rank_zero import rank_zero_only
from rankwise.strategies import Strategy


def estimate(
    make_model: Callable[[], nn.Module],
    make_optimizer: Callable[..., Optimizer | Sequence[Optimizer]],
    batch: object,
    loss: Callable[[Any, Any], Tensor] | None = None,
    *,
    devices: int | str | Sequence[int] = "auto",
    num_nodes: int = 1,
    memory: int | str | None = None,
    precision: int | str | Precision | None = None,
    accelerator: str = "auto",
    strategy: str | Strategy = "auto",
    verbose: bool = True,
    **options: Any,
) -> Estimate:
    """Print each strategy's peak memory a device, and whether it fits. No weights are allocated.

    Args:
        make_model: As for ``strategy.setup``.
        make_optimizer: As for ``strategy.setup``.
        batch: One rank's batch.
        loss: Computes the loss from the model and the batch. By default the model's ``training_step``, or its output.
        devices: A node. They need not exist here.
        memory: Of one device, in bytes or as in "80GiB".
        strategy: Only this one. "auto_fit" adds what that would choose to the table.
        verbose: Print the table.
        **options: As for ``rankwise.connect``.
    """
    for name, factory in (("make_model", make_model), ("make_optimizer", make_optimizer)):
        if not callable(factory):
            raise ConfigurationError(f"{name}={factory!r} is not a function. Pass one, as for strategy.setup().")
    if isinstance(make_model, nn.Module):
        raise ConfigurationError("make_model is a finished model. Pass a function, as in `lambda: Net()`.")
    if isinstance(batch, DataLoader):
        raise ConfigurationError("batch is a DataLoader. Pass one of its batches: next(iter(loader)).")
    flags = Flags(
        strategy=strategy,
        accelerator=accelerator,
        devices=devices,
        num_nodes=num_nodes,
        precision=precision,
        options=options,
    )
    job = job_for(flags, None if memory is None else memory_in_bytes("memory", memory), gpus_here())

    def trace(variation: Variation) -> Trace:
        with randomness.set_aside(), warnings.catch_warnings(), without_weights() as mode, torch.enable_grad():
            warnings.simplefilter("ignore")  # they would be about a run that is not the user's
            rehearsal = Rehearsal(job, mode, variation)
            rehearsal.bind(rehearsal.own_plan())
            return rehearsal.trace(partial(step, mode))

    def step(mode: Weightless, strategy: Strategy) -> None:
        model, optimizers = strategy.setup(lambda: _own_copy(make_model(), mode), make_optimizer)
        for rows in strategy.shard(_repeating(batch, strategy)):
            strategy.backward(strategy.forward(loss or partial(_default_loss, mode), model, rows))
            for optimizer in optimizers if isinstance(optimizers, tuple) else [optimizers]:
                strategy.step(optimizer)

    result = report(trace, job, strategy, alone=True)
    if verbose:
        rank_zero_only(print)(result)
    return result


def _own_copy(model: nn.Module, mode: Weightless) -> nn.Module:
    """A factory may return layers that exist already, and their weights must come to no harm."""
    if not isinstance(model, nn.Module) or not any(type(each) is nn.Parameter for each in model.parameters()):
        return model
    memo = {id(each): mode.parameter_for(each) for each in model.parameters() if type(each) is nn.Parameter}
    return copy.deepcopy(model, memo)


def _repeating(batch: object, strategy: Strategy) -> Iterable[object]:
    """A loader of the batch's own rows, so that ``global_batch_size`` can take fewer of them at once."""
    batch = map_tensors(lambda each: each if each.is_meta else each.detach().cpu(), batch)
    lengths = {len(each) if each.dim() else 0 for each in tensors_in(batch)}
    if len(lengths) != 1 or not (rows := lengths.pop()):
        return [batch] * 2

    def first(indices: list[int]) -> object:
        return map_tensors(lambda each: each[: len(indices)], batch)

    order: Any = range(2 * (strategy.plan.options.global_batch_size or rows * strategy.world_size))
    return DataLoader(order, rows, collate_fn=first)


def _default_loss(mode: Weightless, model: Any, batch: object) -> Tensor:
    module = model.module
    if hasattr(module, "training_step") and "LightningModule" not in module.training_step.__qualname__:
        output = module.training_step(batch, *[0][: len(inspect.signature(module.training_step).parameters) - 1])
    elif isinstance(batch, Mapping):
        output = module(**batch)
    elif isinstance(batch, list | tuple):
        formals = inspect.signature(module.forward).parameters.values()
        is_open = any(each.kind is each.VAR_POSITIONAL for each in formals)
        output = module(*(batch if is_open else batch[: len(formals)]))
    else:
        output = module(batch)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss
    mode.note(
        "The model returns no loss, so the mean of its outputs stood in. Pass loss= to count the real one's memory."
    )
    return torch.stack([each.mean() for each in tensors_in(output) if each.requires_grad]).mean()
