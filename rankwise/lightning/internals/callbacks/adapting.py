"""Lightning's callbacks: those that an engine cannot run, and those that need help with partitioned weights."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import cast

from torch import Tensor, nn

from rankwise.errors import ConfigurationError
from rankwise.lightning.internals import copying
from rankwise.lightning.internals.callbacks import averaging
from rankwise.lightning.internals.checkpoints.saving import Files
from rankwise.lightning.internals.engine_view import EngineView
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.internals.patches import Patches
from rankwise.lightning.internals.stock_types import Callback, LightningModule, ModelSummary, Trainer, WeightAveraging
from rankwise.strategies.needs import Needs


def install(trainer: Trainer, namespace: Namespace, engine: EngineView, files: Files, patches: Patches) -> None:
    def adapt_callbacks(attach: Callable[[], None]) -> None:
        attach()  # adds those of the module's configure_callbacks
        check(trainer, namespace, engine)
        copying.prepare(trainer, patches, with_model=not engine.needs.partitions_state)
        if engine.needs.partitions_state:
            for callback in trainer.callbacks:
                _adapt(callback, namespace, engine, files, patches)

    patches.around(trainer._callback_connector, "_attach_model_callbacks", adapt_callbacks)


def check(trainer: Trainer, namespace: Namespace, engine: EngineView) -> None:
    """Refuse the callbacks that this strategy would run wrongly."""
    if trainer.state.fn != "fit":
        return
    for callback in trainer.callbacks:
        if (cause := _objection(callback, trainer.lightning_module, namespace, engine.needs)) is not None:
            raise ConfigurationError(
                f"{type(callback).__name__} cannot run under strategy={engine.plan.strategy!r}: {cause}"
            )


def _objection(callback: Callback, module: LightningModule, namespace: Namespace, needs: Needs) -> str | None:
    stock = namespace.module("callbacks")
    if isinstance(callback, stock.BaseFinetuning) and not needs.unfreezing:
        return (
            "it unfreezes layers during training, and this engine fixes the trained parameters at set-up. "
            "Use strategy='ddp', or one fit for each phase with the layers frozen beforehand."
        )
    if isinstance(callback, stock.ModelPruning) and needs.partitions_state:
        return "it replaces parameters, which this engine has partitioned. Use strategy='ddp', or prune after fit."
    # By name: importing its module needs the requests package.
    if needs.partitions_state and "ServableModuleValidator" in (kind.__name__ for kind in type(callback).__mro__):
        return "it serves the model from rank zero alone, which holds only a part of it. Use strategy='ddp'."
    is_overridden = namespace.module("utilities.model_helpers").is_overridden
    if (
        isinstance(callback, stock.StochasticWeightAveraging)
        and needs.partitions_state
        and is_overridden("configure_model", module)
    ):
        return (
            "it copies the model before configure_model has built it. "
            "Build the layers in __init__, or use the WeightAveraging callback."
        )
    return None


def _adapt(callback: Callback, namespace: Namespace, engine: EngineView, files: Files, patches: Patches) -> None:
    stock = namespace.module("callbacks")
    if isinstance(callback, stock.ModelSummary):
        patches.around(callback, "_summary", partial(_with_whole_counts, engine))
    elif isinstance(callback, stock.StochasticWeightAveraging):
        averaging.adapt_stochastic_averaging(callback, engine, patches)
    elif isinstance(callback, getattr(stock, "WeightAveraging", ())):  # new in Lightning 2.6
        averaging.adapt_weight_averaging(cast(WeightAveraging, callback), engine, files, patches)


def _with_whole_counts(
    engine: EngineView, summarise: Callable[..., ModelSummary], trainer: Trainer, module: nn.Module
) -> object:
    """Lightning counts the elements that this rank holds."""

    def count(parameters: Iterable[Tensor]) -> int:
        return sum(engine.state.shape(parameter).numel() for parameter in parameters)

    summary = summarise(trainer, module)
    counts = {
        "total_parameters": count(module.parameters()),
        "trainable_parameters": count(parameter for parameter in module.parameters() if parameter.requires_grad),
        "param_nums": [count(module.get_submodule(name).parameters()) for name in summary.layer_names],
    }
    # They are read-only properties, so only a subclass can change them.
    return type(type(summary).__name__, (type(summary),), vars(summary) | counts | {"__init__": object.__init__})()
