"""Sending calls elsewhere: a wrapped module's forward pass, or a method of one of an engine's objects."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


def intercept(owner: object, name: str, function: Callable[..., Any]) -> None:
    """Send calls of one object's method to ``function``, which gets that method as its first argument."""
    setattr(owner, name, partial(function, getattr(owner, name)))


def call_through(
    wrapper: nn.Module, module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call ``function`` from inside ``wrapper``, which only knows how to call ``module``."""
    if function is module:
        return wrapper(*args, **kwargs)
    if wrapper is module:
        return function(*args, **kwargs)
    return call_as_forward(wrapper, module, function, *args, **kwargs)


def call_as_forward(
    caller: nn.Module, module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call ``caller`` while ``function`` replaces ``module.forward``, so that the module's hooks run around it."""
    attributes = vars(module)
    own_forward = attributes.get("forward")  # torch.compile leaves one on the instance

    def restore() -> None:
        if own_forward is None:
            attributes.pop("forward", None)
        else:
            attributes["forward"] = own_forward

    def redirected(*args: Any, **kwargs: Any) -> Any:
        restore()  # the function may call the module itself
        return function(*args, **kwargs)

    attributes["forward"] = redirected
    try:
        return caller(*args, **kwargs)
    finally:
        restore()
