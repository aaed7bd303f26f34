"""Making Lightning's own Trainer and Fabric use our connector."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from types import ModuleType
from typing import Any

from rankwise.lightning.import_hook import when_imported
from rankwise.lightning.internals.namespace import NAMESPACES, Namespace
from rankwise.lightning.internals.patches import Patches
from rankwise.options import Options

_FABRIC_MODULES = ("lightning.fabric.fabric", "lightning_fabric.fabric")
_FLAGS = ("strategy", "accelerator", "devices", "num_nodes", "precision", "sync_batchnorm", "cluster")

# Process-wide, as register() is: it serves Trainers that other people's code builds.
_lock = threading.RLock()
_patches = Patches()
_overrides: dict[str, Any] | None = None
"""None while nothing is registered."""
_building = threading.local()
_used = threading.Event()


def register(**options: Any) -> None:
    """Resolve every ``Trainer`` and ``Fabric`` built from now on with rankwise, in both of Lightning's namespaces.

    Args:
        **options: Any argument of ``rankwise.connect``, such as ``strategy``, ``devices`` or ``timeout``. It applies
            to each of them and replaces its own, with a notice. A later call replaces an earlier one.
    """
    global _overrides  # noqa: PLW0603
    Options.parse({name: value for name, value in options.items() if name not in _FLAGS}, {})
    with _lock:
        _patches.close()
        _overrides = options
        _used.clear()
        for namespace in NAMESPACES:
            namespace.replace_connector(_patches, partial(_build_connector, namespace))
        for name in _FABRIC_MODULES:
            _patches.enter_context(when_imported(name, _replace_fabrics_constructor))


def unregister() -> None:
    """Undo ``register``. Trainers and Fabrics that exist keep their strategies."""
    global _overrides  # noqa: PLW0603
    with _lock:
        _patches.close()
        _overrides = None


def was_used() -> bool:
    """Whether this process has built a Trainer or a Fabric since the latest ``register``."""
    return _used.is_set()


def overrides() -> Mapping[str, Any]:
    """What ``register`` was given, for a Fabric that is being built."""
    _used.set()
    return _overrides or {}


@contextmanager
def registered(namespace: Namespace, options: Mapping[str, Any]) -> Iterator[None]:
    """Our connector for the next Trainer that this thread builds."""
    with _lock, Patches() as patches:
        namespace.replace_connector(patches, partial(_build_connector, namespace))
        _building.options = options
        try:
            yield
        finally:
            _building.options = None


def _build_connector(namespace: Namespace, **flags: Any) -> Any:
    from rankwise.lightning.connector import make_connector  # imports torch, which a script may want to set up first
    from rankwise.lightning.exceptions import as_lightnings_too

    options, _building.options = getattr(_building, "options", None), None
    if options is None and _overrides is None:  # another thread's stock Trainer, while we build one of ours
        return namespace.stock_connector(**flags)
    _used.set()
    with as_lightnings_too(namespace):
        return make_connector(namespace, flags, options or {}, _overrides or {})


def _replace_fabrics_constructor(module: ModuleType) -> None:
    """Its connector would not do: ``setup`` and ``setup_dataloaders`` do a strategy's work themselves."""
    stock_init = module.Fabric.__init__

    @wraps(stock_init)
    def __init__(self: object, **keywords: Any) -> None:
        from rankwise.lightning.internals.fabric.adapter import Adapter, construct  # imports torch

        if isinstance(self, Adapter):  # rankwise.Fabric has left a strategy to Lightning
            stock_init(self, **keywords)
            return
        call = inspect.signature(stock_init).bind(self, **keywords)
        call.apply_defaults()
        construct(self, stock_init, call.kwargs, {}, overrides())

    module.Fabric.__init__ = __init__
    _patches.callback(setattr, module.Fabric, "__init__", stock_init)
