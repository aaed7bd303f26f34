"""Keeping ranks on one route through a sharded model, where each layer needs all of them."""

from __future__ import annotations

import zlib
from itertools import zip_longest

from torch import nn

from rankwise.collectives import Collective
from rankwise.errors import ConfigurationError
from rankwise.strategies.gradients import highest_on_any_rank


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
        self.meet(place, tolerated=())

    def meet(self, place: str, *, tolerated: tuple[str, ...]) -> list[str]:
        """``compare``, but ranks may differ if all their places start with one of ``tolerated``. Then returns those."""
        if self._collective.size == 1:
            return []
        places, self._places = [*self._places, place], []
        digest = zlib.crc32("\n".join(places).encode()) >> 1
        if highest_on_any_rank(self._collective, [digest, -digest]) == [digest, -digest]:
            return []
        routes = self._collective.gather_objects(places)
        if all(route[-1].startswith(tolerated) for route in routes):
            return [route[-1] for route in routes]
        fork = next(each for each in zip_longest(*routes, fillvalue=place) if len(set(each)) > 1)
        other = next(rank for rank, each in enumerate(fork) if each != fork[0])
        raise ConfigurationError(
            f"The ranks ran different layers: rank 0 reached {fork[0]}, where rank {other} reached {fork[other]}. "
            f"{self._advice}"
        )


def keep_in_lockstep(module: nn.Module, *, generation: bool) -> None:
    """Have transformers' LayerDrop call every layer and, with ``generation``, ``generate`` run until all ranks end."""
    for layer in filter(_is_from_transformers, module.modules()):
        if generation or not hasattr(layer, "generate"):
            vars(layer)["_is_fsdp_managed_module"] = True


def _is_from_transformers(layer: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(layer).__mro__)
