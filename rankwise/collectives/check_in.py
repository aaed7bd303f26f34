"""Before a process group is made, rank zero checks that the ranks fit together. gloo and NCCL would hang or crash."""

from __future__ import annotations

import json
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass

import torch.distributed as dist

from rankwise.clusters.base import LOOPBACK, Layout
from rankwise.collectives.interfaces import is_loopback, source_address
from rankwise.collectives.rendezvous import AFTER_THE_WATCHDOG, Rendezvous, fetch, fresh_store, stays_on_loopback
from rankwise.diagnostics.activity import operation
from rankwise.diagnostics.wording import grouped
from rankwise.errors import ConfigurationError

_STRAGGLER_SECONDS = 5.0
"""How long a refusal waits for one more rank, which could not hear it once rank zero has taken the store along."""


@dataclass(frozen=True, kw_only=True)
class Arrival:
    """What a rank says of itself."""

    rank: int
    world_size: int
    local_size: int
    host: str
    accelerator: str
    """Empty where the user has named the back end, so that it does not follow from the type of device."""
    source: str | None
    """Its address on the route to rank zero."""
    devices: Sequence[tuple[int, str]]
    """Index and hardware id of each device that would do for it alone, its choice first. Empty if it can share."""


@dataclass(frozen=True)
class Admission:
    address: str | None = None
    """The address of this host at which the other ranks reach it, if known."""
    device: int | None = None
    """The device to take in place of the plan's, which another rank has."""


# By process id. It holds for as long as the process group does, which outlives the strategy that made it.
_admissions: dict[int, Admission] = {}


def check_in(rendezvous: Rendezvous, accelerator: str, devices: Sequence[tuple[int, str]], timeout: float) -> Admission:
    """Collective. Raises ``ConfigurationError`` on every rank if they contradict each other."""
    layout, topology = rendezvous.layout, rendezvous.layout.topology
    if topology.world_size == 1:
        return Admission(None if dist.is_initialized() else LOOPBACK)
    if dist.is_initialized() or layout.port is None:  # the ranks have met already, or will in an engine's own way
        return _admissions.get(os.getpid()) or _unchecked(layout)
    own = Arrival(
        rank=topology.rank,
        world_size=topology.world_size,
        local_size=topology.local_size,
        host=os.environ.get("NCCL_HOSTID") or socket.gethostname(),  # as NCCL tells hosts apart
        accelerator=accelerator,
        source=_source(layout),
        devices=devices,
    )
    with operation("rendezvous"):
        store = fresh_store(rendezvous, "check-in", timeout + AFTER_THE_WATCHDOG)
        ticket = store.add("tickets", 1)
        store.set(f"arrival{ticket}", json.dumps(asdict(own)))
        if own.rank == 0 and store.add("judges", 1) == 1:
            store.set("verdict", json.dumps(_judge(_arrivals(store))))
        count, refusal, moved, far_address = json.loads(fetch(store, "verdict"))
        if refusal:
            if ticket <= count:
                store.add("heard", 1)
            _within_patience(lambda: own.rank != 0 or store.add("heard", 0) >= count)
            raise ConfigurationError(refusal)
    if ticket > count:
        raise ConfigurationError(
            f"This process is rank {own.rank} of {own.world_size}, but the job at {layout.address}:{layout.port} has "
            f"all its {count} ranks already. Give each process a rank of its own, and each job its own MASTER_PORT."
        )
    # On rank zero's own host, the route to it may be loopback. The route to another host then shows the way.
    address = source_address(far_address) if far_address and is_loopback(own.source or LOOPBACK) else own.source
    _admissions[os.getpid()] = Admission(address, moved.get(str(own.rank)))
    return _admissions[os.getpid()]


def _source(layout: Layout) -> str | None:
    return LOOPBACK if stays_on_loopback(layout) else source_address(layout.address)


def _unchecked(layout: Layout) -> Admission:
    """The user's own group may span more hosts than the layout knows of, so it is never tied to loopback."""
    source, is_local = _source(layout), stays_on_loopback(layout) and not dist.is_initialized()
    return Admission(source if is_local or not is_loopback(source or LOOPBACK) else None)


def _arrivals(store: dist.Store) -> list[Arrival]:
    arrivals: list[Arrival] = []
    ranks: set[int] = set()
    sizes: set[int] = set()
    while len(arrivals) < max(sizes, default=1) or len(arrivals) < store.add("tickets", 0):
        is_refused = len(sizes) > 1 or len(ranks) < len(arrivals)
        if is_refused and not _within_patience(lambda: store.add("tickets", 0) > len(arrivals)):
            break
        arrivals.append(Arrival(**json.loads(fetch(store, f"arrival{len(arrivals) + 1}"))))
        ranks.add(arrivals[-1].rank)
        sizes.add(arrivals[-1].world_size)
    return sorted(arrivals, key=lambda each: each.rank)


def _within_patience(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _STRAGGLER_SECONDS
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return holds


def _judge(arrivals: list[Arrival]) -> tuple[int, str | None, dict[int, int], str | None]:
    """How many were heard, why they are refused, who changes device, and an address that is not loopback."""
    far_address = next((each.source for each in arrivals if not is_loopback(each.source or LOOPBACK)), None)
    try:
        _check_ranks(arrivals)
        return len(arrivals), None, _spread(arrivals), far_address
    except ConfigurationError as error:
        return len(arrivals), str(error), {}, None


def _check_ranks(arrivals: list[Arrival]) -> None:
    if len({each.world_size for each in arrivals}) > 1:
        views = [
            f"{ranks} {'counts' if ranks.count('rank') == 1 else 'count'} {size} ranks, {local} of them on that node"
            for size, local in sorted({(each.world_size, each.local_size) for each in arrivals})
            for ranks, _ in grouped({e.rank: "" for e in arrivals if (e.world_size, e.local_size) == (size, local)})
        ]
        raise ConfigurationError(
            f"The ranks disagree on the world size: {'; '.join(views)}. Give every node the same devices= and "
            "num_nodes=, or the same WORLD_SIZE. Under SLURM, ask for --gpus-per-node, or start one task a GPU."
        )
    if len(kinds := {each.accelerator: each.rank for each in reversed(arrivals)}) > 1:
        found = " and ".join(f"rank {rank} runs on {kind}" for kind, rank in reversed(kinds.items()))
        raise ConfigurationError(
            f"Every rank must have the same type of device, but {found}. "
            "Name one with accelerator=, and check that each rank sees such a device."
        )
    rank, claims = Counter(each.rank for each in arrivals).most_common(1)[0]
    if claims > 1:
        raise ConfigurationError(
            f"{claims} processes claim to be rank {rank}, on {_hosts(each for each in arrivals if each.rank == rank)}. "
            "Give each node its own NODE_RANK, or each process its own RANK, and each job its own MASTER_PORT."
        )


def _spread(arrivals: list[Arrival]) -> dict[int, int]:
    """A device for each rank whose choice is taken. Those with the fewest alternatives choose first."""
    owners: dict[tuple[str, str | None, str], int] = {}
    moved = {}
    for each in sorted((each for each in arrivals if each.devices), key=lambda each: len(each.devices)):
        options = {(each.host, each.source, hardware): index for index, hardware in each.devices}
        free = next((device for device in options if device not in owners), None)
        if free is None:
            taken = next(iter(options))
            raise ConfigurationError(
                f"rank {owners[taken]} and rank {each.rank} would share one GPU ({taken[2]} on {each.host}), which "
                "NCCL cannot serve. Give each rank its own: check CUDA_VISIBLE_DEVICES, devices= and the scheduler's "
                "GPU binding. To let ranks share a card, pass process_group_backend='gloo'."
            )
        owners[free] = each.rank
        if options[free] != each.devices[0][0]:
            moved[each.rank] = options[free]
    return moved


def _hosts(arrivals: Iterable[Arrival]) -> str:
    return " and ".join(sorted({each.host for each in arrivals}))
