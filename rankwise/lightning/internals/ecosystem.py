"""Lightning's callbacks and tools under our strategies."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rankwise.errors import ConfigurationError
from rankwise.lightning.internals import averaging
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.translation.accelerators import PluginAccelerator
from rankwise.lightning.translation.clusters import EnvironmentCluster

if TYPE_CHECKING:
    from rankwise.lightning.bridge import Bridge


def install(trainer: Any, bridge: Bridge, patches: Patches) -> None:
    def adapt_callbacks(attach: Callable[[], None]) -> None:
        attach()  # adds those of the module's configure_callbacks
        check(trainer, bridge)
        if bridge.core.needs.partitions_state:
            for callback in trainer.callbacks:
                _adapt(callback, bridge, patches)

    patches.around(trainer._callback_connector, "_attach_model_callbacks", adapt_callbacks)
    if (module := bridge.lightning_module)._compiler_ctx is not None:
        patches.set(module, "log", torch.compiler.disable(module.log))  # tracing it recompiles at best, or crashes
    # Projects read this flag to decide whether the loaders that they swap in need a DistributedSampler.
    if bridge.plan.options.use_distributed_sampler:
        patches.set(trainer._accelerator_connector, "use_distributed_sampler", True)
        patches.set(trainer._data_connector, "_requires_distributed_sampler", lambda loader: False)
    if bridge.namespace.version.startswith("2.5.0"):
        patches.around(
            bridge.namespace.module("trainer.connectors.data_connector"), "_is_dataloader_shuffled", _is_shuffled
        )
    sets_up_itself = not bridge.namespace.defines(bridge.accelerator.setup_device)
    if sets_up_itself and not isinstance(bridge.plan.parts.accelerator, PluginAccelerator):
        bridge.accelerator.setup_device(bridge.root_device)
    if isinstance(cluster := bridge.plan.parts.cluster, EnvironmentCluster):
        cluster.environment.set_global_rank(bridge.global_rank)
        cluster.environment.set_world_size(bridge.world_size)
        patches.callback(cluster.environment.teardown)
    if is_tuning(trainer) and not bridge.core.make_launcher().caller_is_rank:
        patches.around(trainer, "_run", partial(_run_until_tuned, trainer, bridge))


def _is_shuffled(stock: Callable[[Any], bool], loader: Any) -> bool:
    """Lightning 2.5.0 fails on an evaluation loader whose batch sampler has no sampler inside."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    return (batch_sampler is None or hasattr(batch_sampler, "sampler")) and stock(loader)


def check(trainer: Any, bridge: Bridge) -> None:
    """Refuse the callbacks that this strategy would run wrongly."""
    if trainer.state.fn != "fit":
        return
    for callback in trainer.callbacks:
        if (cause := _objection(callback, bridge)) is not None:
            raise ConfigurationError(
                f"{type(callback).__name__} cannot run under strategy={bridge.plan.strategy!r}: {cause}"
            )


def _objection(callback: Any, bridge: Bridge) -> str | None:
    needs, stock = bridge.core.needs, bridge.namespace.module("callbacks")
    if isinstance(callback, stock.BaseFinetuning) and not needs.unfreezing:
        return (
            "it unfreezes layers during training, and this engine fixes the trained parameters at set-up. "
            "Use strategy='ddp', or one fit for each phase with the layers frozen beforehand."
        )
    if isinstance(callback, stock.ModelPruning) and needs.partitions_state:
        return "it replaces parameters, which this engine has partitioned. Use strategy='ddp', or prune after fit."
    is_overridden = bridge.namespace.module("utilities.model_helpers").is_overridden
    if (
        isinstance(callback, stock.StochasticWeightAveraging)
        and needs.partitions_state
        and is_overridden("configure_model", bridge.lightning_module)
    ):
        return (
            "it copies the model before configure_model has built it. "
            "Build the layers in __init__, or use the WeightAveraging callback."
        )
    return None


def _adapt(callback: Any, bridge: Bridge, patches: Patches) -> None:
    stock = bridge.namespace.module("callbacks")
    if isinstance(callback, stock.ModelSummary):
        patches.around(callback, "_summary", partial(_with_whole_counts, bridge))
    elif isinstance(callback, stock.StochasticWeightAveraging):
        averaging.adapt_stochastic_averaging(callback, bridge, patches)
    elif isinstance(callback, getattr(stock, "WeightAveraging", ())):  # new in Lightning 2.6
        averaging.adapt_weight_averaging(callback, bridge, patches)


def _with_whole_counts(bridge: Bridge, summarise: Callable[..., Any], trainer: Any, module: nn.Module) -> Any:
    """Lightning counts the elements that this rank holds."""

    def count(parameters: Iterable[Tensor]) -> int:
        return sum(bridge.core.state.shape(parameter).numel() for parameter in parameters)

    summary = summarise(trainer, module)
    counts = {
        "total_parameters": count(module.parameters()),
        "trainable_parameters": count(parameter for parameter in module.parameters() if parameter.requires_grad),
        "param_nums": [count(module.get_submodule(name).parameters()) for name in summary.layer_names],
    }
    summary.__class__ = type(type(summary).__name__, (type(summary),), counts)  # they are read-only properties
    return summary


# The Tuner, where the ranks are other processes than its caller.


def is_tuning(trainer: Any) -> bool:
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def _run_until_tuned(trainer: Any, bridge: Bridge, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The Tuner ends a run by raising. Lightning catches that in the caller, which a rank has to do for itself."""
    try:
        return run(*args, **kwargs)
    except bridge.namespace.tuner_exit:
        bridge.namespace.module("trainer.call")._call_teardown_hook(trainer)
        trainer._teardown()
        trainer.state.status = bridge.namespace.module("trainer.states").TrainerStatus.FINISHED
        trainer.state.stage = None
        return None


def tuning_results(trainer: Any) -> dict[str, Any]:
    """What the finders among the callbacks found, by their state keys. They keep it out of their state."""
    stock = trainer.strategy.namespace.module("callbacks")
    results = {}
    for callback in trainer.callbacks:
        if isinstance(callback, stock.LearningRateFinder):
            results[callback.state_key] = callback.optimal_lr
        elif isinstance(callback, stock.BatchSizeFinder):
            results[callback.state_key] = callback.optimal_batch_size
    return results


def apply_tuning_results(trainer: Any, results: dict[str, Any]) -> None:
    namespace, module = trainer.strategy.namespace, trainer.lightning_module
    set_attribute = namespace.module("utilities.parsing").lightning_setattr
    for callback in trainer.callbacks:
        if (found := results.get(callback.state_key)) is None:
            continue
        if isinstance(callback, namespace.module("callbacks").BatchSizeFinder):
            callback.optimal_batch_size = found
            set_attribute(module, callback._batch_arg_name, found)
            continue
        callback.optimal_lr = found
        if callback._update_attr and (rate := found.suggestion()) is not None:
            name = namespace.module("tuner.lr_finder")._determine_lr_attr_name(module, callback._attr_name)
            set_attribute(module, name, rate)
