"""Removing what ``fully_shard`` leaves on modules. torch has no way to undo it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.distributed._composable_state import _module_state_mapping


class Traces:
    """The classes, attributes and hooks that a model gained during ``recording``. Later ones are the user's."""

    def __init__(self) -> None:
        self._classes: dict[nn.Module, type[nn.Module]] = {}
        self._entries: list[tuple[dict[Any, Any], set[Any]]] = []

    @contextmanager
    def recording(self, root: nn.Module) -> Iterator[None]:
        classes = {module: type(module) for module in root.modules()}
        tables = [vars(module) for module in classes]
        tables += [
            table
            for module in classes
            for name, table in vars(module).items()
            if "hooks" in name and isinstance(table, dict)
        ]
        before = [set(table) for table in tables]
        yield
        self._classes = {module: kind for module, kind in classes.items() if type(module) is not kind}
        self._entries = [(table, table.keys() - keys) for table, keys in zip(tables, before, strict=True)]

    def remove(self) -> None:
        for module, kind in self._classes.items():
            module.__class__ = kind
            _module_state_mapping.pop(module, None)  # or the module could never be sharded again
        for table, added in self._entries:
            for key in added:
                table.pop(key, None)
