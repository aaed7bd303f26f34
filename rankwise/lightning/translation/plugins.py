"""The ``plugins`` flag."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from rankwise.clusters import Cluster
from rankwise.errors import ConfigurationError
from rankwise.lightning.internals.namespace import Namespace
from rankwise.lightning.translation.choices import Choices, shown
from rankwise.precision import Precision


def as_list(flag: object) -> list[Any]:
    """A flag that takes nothing, one thing or several."""
    if flag is None:
        return []
    return list(flag) if isinstance(flag, Iterable) and not isinstance(flag, str) else [flag]


def claim_plugins(namespace: Namespace, plugins: object, choices: Choices) -> None:
    """File each plugin under the choice that it makes, still in Lightning's form."""
    stock = namespace.module("plugins")
    for plugin in as_list(plugins):
        source = f"plugins={shown(plugin)}"
        if isinstance(plugin, Precision | stock.Precision):
            choices.claim("precision", plugin, source)
        elif isinstance(plugin, Cluster | stock.ClusterEnvironment):
            choices.claim("cluster", plugin, source)
        elif isinstance(plugin, stock.CheckpointIO):
            choices.claim("checkpoint_io", plugin, source)
        elif type(plugin) is getattr(stock, "TorchSyncBatchNorm", None):  # Fabric has neither of these
            choices.claim("sync_batchnorm", True, source)
        elif isinstance(plugin, getattr(stock, "LayerSync", ())):
            raise ConfigurationError(
                f"{source} cannot be honoured: rankwise synchronises layers itself, and only BatchNorm. "
                "Pass sync_batchnorm=True, or convert the layers in the module's setup()."
            )
        else:
            raise ConfigurationError(
                f"{source} is not a plugin. Pass Lightning's Precision, ClusterEnvironment, CheckpointIO or "
                "TorchSyncBatchNorm, or a rankwise.Precision or rankwise.Cluster."
            )
