"""Making Lightning's own Trainer use our connector."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from rankwise.lightning.connector import Connector
from rankwise.lightning.internals.namespace import Namespace, installed_namespaces
from rankwise.lightning.internals.patches import Patches
from rankwise.options import Options

_lock = threading.RLock()
_registered = Patches()


def register(**options: Any) -> None:
    """Resolve every Lightning ``Trainer`` built from now on with rankwise. ``options`` apply to each of them."""
    Options.parse(options, {})
    with _lock:
        _registered.undo()
        for namespace in installed_namespaces():
            _replace_connector(_registered, namespace, options)


def unregister() -> None:
    """Undo ``register``. Trainers that exist keep their strategies."""
    with _lock:
        _registered.undo()


@contextmanager
def registered(namespace: Namespace, options: dict[str, Any]) -> Iterator[None]:
    """``register`` for the construction of one Trainer."""
    with _lock, Patches() as patches:
        _replace_connector(patches, namespace, options)
        yield


def _replace_connector(patches: Patches, namespace: Namespace, options: dict[str, Any]) -> None:
    patches.set(namespace.module("trainer.trainer"), "_AcceleratorConnector", partial(Connector, namespace, options))
