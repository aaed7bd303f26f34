"""Random numbers on a mesh: alike where ranks compute on the same values, and unlike where they do not."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from rankwise.context import RankContext
from rankwise.data import randomness
from rankwise.diagnostics.activity import operation


@contextmanager
def drawn_by_replica(context: RankContext) -> Iterator[None]:
    """Collective. Inside, the ranks of a replica draw the same numbers, and other replicas draw others.

    That holds however the ranks were seeded, and whatever a checkpoint has restored. The first replica draws what one
    process would.
    """
    if context.replica.size > 1:
        with operation("a call of a split model", sealed=True):
            randomness.restore(context.replica.broadcast(randomness.capture(context.device)), context.device)
    index = context.data_replica[0]
    with drawn_apart(f"replica {index}", context.device, only_if_used=True) if index else nullcontext():
        yield


@contextmanager
def drawn_apart(label: str, device: torch.device, *, only_if_used: bool = False) -> Iterator[None]:
    """Inside, torch draws numbers that depend on ``label``. Afterwards its generators have moved on, whatever that was.

    All follows from the generators' states, which checkpoints keep and activation checkpointing replays.
    """
    before = _states(device)
    _seed(before, label, device)
    seeded = _states(device)
    try:
        yield
    finally:
        if only_if_used and all(map(torch.equal, seeded, _states(device))):
            torch.set_rng_state(before[0])
            for state in before[1:]:
                torch.get_device_module(device).set_rng_state(state, device)
        else:
            _seed(before, "afterwards", device)


def _states(device: torch.device) -> list[Tensor]:
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]


def _seed(states: list[Tensor], label: str, device: torch.device) -> None:
    digest = hashlib.blake2b(b"".join(bytes(each.tolist()) for each in states) + label.encode(), digest_size=8)
    seed = int.from_bytes(digest.digest(), "little") >> 1
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
