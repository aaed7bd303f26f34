"""Patches for a process that ends with the check, and so are never undone."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from types import ModuleType
from typing import Any

from rankwise.lightning.import_hook import when_imported

Call = Callable[..., Any]
_import_hooks = ExitStack()  # never closed: it only keeps them alive


def around(owner: object, name: str, wrapper: Call) -> None:
    """Replace a function or method by ``wrapper``, which gets the present one as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def around_everywhere(function: Call, wrapper: Call) -> None:
    """``around``, in each of our modules that has imported ``function``."""
    for name, module in list(sys.modules.items()):
        if name.startswith("rankwise.") and vars(module).get(function.__name__) is function:
            around(module, function.__name__, wrapper)


def on_import(name: str, action: Callable[[ModuleType], None]) -> None:
    _import_hooks.enter_context(when_imported(name, action))
