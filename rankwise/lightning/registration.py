"""Making Lightning's own Trainer use our connector."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from rankwise.lightning.internals.namespace import NAMESPACES, Namespace
from rankwise.lightning.internals.patches import Patches
from rankwise.options import Options

_FLAGS = ("strategy", "accelerator", "devices", "num_nodes", "precision", "sync_batchnorm", "cluster")

# Process-wide, as register() is: it serves Trainers that other people's code builds.
_lock = threading.RLock()
_patches = Patches()
_overrides: dict[str, Any] | None = None
"""None while nothing is registered."""
_building = threading.local()
_used = threading.Event()


def register(**options: Any) -> None:
    """Resolve every Lightning ``Trainer`` built from now on with rankwise, in both of Lightning's namespaces.

    Args:
        **options: Any argument of ``rankwise.connect``, such as ``strategy``, ``devices`` or ``timeout``. It applies
            to each Trainer and replaces the Trainer's own, with a notice. A later call replaces an earlier one.
    """
    global _overrides  # noqa: PLW0603
    Options.parse({name: value for name, value in options.items() if name not in _FLAGS}, {})
    with _lock:
        _patches.close()
        _overrides = options
        _used.clear()
        for namespace in NAMESPACES:
            namespace.replace_connector(_patches, partial(_build_connector, namespace))


def unregister() -> None:
    """Undo ``register``. Trainers that exist keep their strategies."""
    global _overrides  # noqa: PLW0603
    with _lock:
        _patches.close()
        _overrides = None


def was_used() -> bool:
    """Whether this process has built a Trainer since the latest ``register``."""
    return _used.is_set()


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
