"""Several models under one strategy."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

_UNSET = object()


@dataclass(eq=False)
class HeldModel:
    module: nn.Module
    is_trained: bool
    handle: weakref.ref[nn.Module] | None = None
    """What a plain loop holds. Once it has let go of that, the model can be released."""
    was_called: bool = False
    """Its handle has run with gradients on since its last step."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """The strategy's attributes for this model, while they are another's."""

    @property
    def is_dropped(self) -> bool:
        return self.handle is not None and self.handle() is None


class Models:
    """An engine is written for one model, which it keeps in attributes such as ``module`` and ``state``.

    Those that taking a model has rebound are kept for each model, and put in place while that model is in use. The
    others, such as a plugin's counters, are shared. At rest the strategy shows the latest model.
    """

    def __init__(self, strategy: object) -> None:
        self._strategy = strategy
        self._names: set[str] = set()
        self.held: list[HeldModel] = []
        self.current: HeldModel | None = None

    @property
    def trained(self) -> list[HeldModel]:
        return [model for model in self.held if model.is_trained]

    @contextmanager
    def adding(self, model: HeldModel) -> Iterator[None]:
        """Around the engine's taking of ``model``."""
        attributes = vars(self._strategy)
        before, previous = dict(attributes), self.current
        if previous is not None:
            previous.attributes = before
        self.current = model
        try:
            yield
            self.held.append(model)
        finally:
            new = {name for name, value in attributes.items() if before.get(name, _UNSET) is not value} - self._names
            self._names |= new
            for other in self.held:
                if other is not model:
                    other.attributes |= {name: before[name] for name in new & before.keys()}
            if model not in self.held:
                self.remove(model)

    def remove(self, model: HeldModel) -> None:
        """The attributes of the last one stay in place, so that its state can still be saved."""
        self.held = [each for each in self.held if each is not model]
        if self.current is model:
            self._switch(self.held[-1] if self.held else None)
        model.attributes = {}

    @contextmanager
    def using(self, model: HeldModel) -> Iterator[None]:
        previous = self.current
        self._switch(model)
        try:
            yield
        finally:
            if previous in self.held:
                self._switch(previous)

    def _switch(self, model: HeldModel | None) -> None:
        previous, self.current = self.current, model
        if model is None or model is previous:
            return
        attributes = vars(self._strategy)
        if previous is not None:
            previous.attributes = {name: attributes.pop(name) for name in self._names if name in attributes}
        attributes.update({name: value for name, value in model.attributes.items() if name in self._names})
        model.attributes = {}
