"""Keeping ranks on one route through a sharded model, where each layer needs all of them."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest

from torch import nn

from rankwise.collectives import Collective
from rankwise.errors import ConfigurationError
from rankwise.strategies.gradients import highest_on_any_rank

IN_LOCKSTEP = "_is_fsdp_managed_module"
"""On a module with this attribute, transformers defaults to ``synced_gpus=True``, and LayerDrop skips no call."""


class Routes:
    """An engine pairs up whatever its ranks send next, so ranks in different layers hang or mix up their weights.

    The engine notes where this rank goes, and compares before it communicates and when a pass ends. ``advice`` ends
    the error: why this engine cannot go on, and what works.
    """

    def __init__(self, collective: Collective, advice: str) -> None:
        self._collective, self._advice = collective, advice
        self._places: list[str] = []

    def note(self, place: str) -> None:
        """``place`` completes "rank 0 reached ...", as "the layer blocks.1" does. Never communicates."""
        if self._collective.size > 1:
            self._places.append(place)

    def compare(self, place: str) -> None:
        """Collective, on the host: raise on every rank unless all have come to ``place`` by the same route."""
        if self._collective.size == 1:
            return
        places, self._places = [*self._places, place], []
        digest = zlib.crc32("\n".join(places).encode()) >> 1
        if highest_on_any_rank(self._collective, [digest, -digest]) == [digest, -digest]:
            return
        routes = self._collective.gather_objects(places)
        fork = next(each for each in zip_longest(*routes, fillvalue=place) if len(set(each)) > 1)
        other = next(rank for rank, each in enumerate(fork) if each != fork[0])
        raise ConfigurationError(
            f"The ranks ran different layers: rank 0 reached {fork[0]}, where rank {other} reached {fork[other]}. "
            f"{self._advice}"
        )


@contextmanager
def generating_in_lockstep(module: nn.Module) -> Iterator[None]:
    """Inside, a rank whose text has ended goes on calling a Hugging Face model until the others' texts have too."""
    layers = [layer for layer in module.modules() if _is_from_transformers(layer) and IN_LOCKSTEP not in vars(layer)]
    for layer in layers:
        vars(layer)[IN_LOCKSTEP] = True
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop(IN_LOCKSTEP, None)


def _is_from_transformers(layer: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(layer).__mro__)
