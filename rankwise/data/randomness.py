"""Reading and setting random state, the process's and that which samplers and datasets keep themselves."""

from __future__ import annotations

import base64
import json
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    import numpy as np

    Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState

RandomState = dict[str, Any]


def capture(device: torch.device | None = None) -> RandomState:
    """The state of the global generators. Cheap enough for every step."""
    state: RandomState = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state(legacy=False)
    if device is not None and device.type in ("cuda", "mps"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    elif device is not None and device.type == "xla":
        state["xla"] = sys.modules["torch_xla.core.xla_model"].get_rng_state(str(device))
    return state


def restore(state: RandomState, device: torch.device | None = None) -> None:
    set_state(random, state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])
    if device is not None and device.type == "xla" and "xla" in state:
        sys.modules["torch_xla.core.xla_model"].set_rng_state(state["xla"], str(device))
    elif device is not None and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def set_aside() -> Iterator[None]:
    """Whatever the block draws or sets, the global generators are afterwards as they were."""
    before = capture()
    try:
        yield
    finally:
        restore(before)


def is_generator(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.random.Generator | numpy.random.RandomState):
        return True
    return isinstance(value, torch.Generator | random.Random) and not isinstance(value, random.SystemRandom)


def get_state(generator: Generator) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        version, words, gauss = state
        generator.setstate((version, tuple(words), gauss))
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def encode(state: object) -> str:
    """As text, which ``weights_only`` loads, no ``map_location`` moves, and ranks with equal states can share."""

    def plain(value: torch.Tensor | np.ndarray[Any, Any] | np.generic) -> object:
        if isinstance(value, torch.Tensor):
            return {"bytes": base64.b64encode(bytes(value.tolist())).decode()}
        return value.tolist()

    return json.dumps(state, default=plain, separators=(",", ":"))


def decode(text: str) -> Any:
    def revive(entry: Mapping[str, Any]) -> object:
        if entry.keys() == {"bytes"}:
            return torch.frombuffer(bytearray(base64.b64decode(entry["bytes"])), dtype=torch.uint8).clone()
        return entry

    return json.loads(text, object_hook=revive)
