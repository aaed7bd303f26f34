"""How ranks find each other: one key-value store a process, served by rank zero."""

from __future__ import annotations

import hmac
import os
import secrets
import socket
import threading
import time
from collections import Counter
from dataclasses import dataclass, replace
from datetime import timedelta

import torch.distributed as dist

from rankwise.clusters.base import LOOPBACK, Layout
from rankwise.collectives.interfaces import LOOPBACK_INTERFACE, address_on_chosen_interface, is_loopback
from rankwise.errors import ConfigurationError, RankFailedError

# Process-wide because a job outlives the strategy that began it. Each store comes with its uses, by purpose.
_stores: dict[object, tuple[dist.Store, Counter[str]]] = {}
_POLL_SECONDS = 0.02
AFTER_THE_WATCHDOG = 30
"""Seconds. A transport that timed out first would end the job without saying who was missing."""
LONGEST_SUSPENSION = 14 * 24 * 3600
"""Seconds. gloo's clock runs on while a job is suspended, so it gets these too, and the watchdog keeps the time."""


@dataclass(frozen=True)
class Rendezvous:
    """What a launcher hands a rank: its own layout and, on rank zero, the socket that is already listening."""

    layout: Layout
    listener: socket.socket | None = None
    is_thread: bool = False
    """True where several ranks share this process, which must then keep no rank in its environment."""
    device: int | None = None
    """From a remote launcher: the index of this rank's device among those that it sees. By default, its local rank."""


Seat = Rendezvous  # its released name, with which plugins annotate find_seat


def stays_on_loopback(layout: Layout) -> bool:
    """A loopback address alone does not settle it: the first of several nodes is often told MASTER_ADDR=localhost."""
    is_tied = os.environ.get("GLOO_SOCKET_IFNAME") == LOOPBACK_INTERFACE
    return layout.topology.num_nodes == 1 or (is_tied and is_loopback(layout.address))


def address_of(layout: Layout) -> str:
    """Where this rank finds rank zero."""
    return LOOPBACK if stays_on_loopback(layout) else layout.address


def listen(layout: Layout, port: int = 0) -> socket.socket:
    """A listening socket that the job's ranks can reach: on loopback alone unless they are on several hosts."""
    if stays_on_loopback(layout):
        return socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
    if (found := address_on_chosen_interface(layout.address)) is not None:
        return socket.create_server((found[1], port), family=found[0], backlog=socket.SOMAXCONN)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN)


def reserve(layout: Layout) -> Rendezvous:
    """Open rank zero's socket before the others start, so that no other job can take the port in between."""
    if layout.topology.rank != 0 or layout.store_is_served or has_store(layout):
        return Rendezvous(layout)
    try:
        listener = listen(layout, layout.port or 0)
    except OSError as error:
        raise ConfigurationError(
            f"Rank 0 cannot listen on port {layout.port}: {error.strerror}. Set MASTER_PORT to a free port"
            + (", or unset it to let rankwise pick one." if layout.topology.num_nodes == 1 else " on every node.")
            + (
                " Check too that no other process is rank 0."
                if layout.external or layout.topology.num_nodes > 1
                else ""
            )
        ) from error
    return Rendezvous(replace(layout, port=listener.getsockname()[1]), listener)


def reserve_for_own_ranks(layout: Layout) -> Rendezvous:
    """``reserve``, in a launcher. Where it starts every rank, it can give them a secret."""
    is_private = layout.topology.num_nodes == 1 and not has_store(layout)
    return reserve(replace(layout, identity=secrets.token_hex(16)) if is_private else layout)


def open_store(rendezvous: Rendezvous, timeout: float) -> dist.Store:
    """The job's store. It lives as long as the process, so that later process groups can meet there too."""
    key = _key(rendezvous.layout)
    if key not in _stores:
        rendezvous = rendezvous if rendezvous.listener else reserve(rendezvous.layout)
        layout, listener = rendezvous.layout, rendezvous.listener
        assert layout.port is not None
        address = layout.address if layout.store_is_served else address_of(layout)
        if listener is None:
            _await_listener(layout, address, timeout)
        store = dist.TCPStore(
            address,
            layout.port,
            is_master=listener is not None,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            multi_tenant=True,  # a user's own init_process_group() on MASTER_PORT then shares this server
            master_listen_fd=listener.detach() if listener else None,
        )
        name = _name_attempt(store, layout) if layout.store_is_served else _prove_identity(store, layout)
        _stores[key] = dist.PrefixStore(f"rankwise{name}", store), Counter()
    _stores[key][0].set_timeout(timedelta(seconds=timeout))
    return _stores[key][0]


def fresh_store(rendezvous: Rendezvous, purpose: str, timeout: float) -> dist.Store:
    """An unused part of the job's store, the same for each rank's nth call with this ``purpose``."""
    store, uses = open_store(rendezvous, timeout), _stores[_key(rendezvous.layout)][1]
    uses[purpose] += 1
    return dist.PrefixStore(f"{purpose}{uses[purpose]}", store)


def close_store(layout: Layout) -> None:
    _stores.pop(_key(layout), None)


def has_store(layout: Layout) -> bool:
    return layout.port is not None and _key(layout) in _stores


def _key(layout: Layout) -> object:
    return os.getpid(), layout.topology.rank, layout.address, layout.port  # ranks may be threads, or forks


def _await_listener(layout: Layout, address: str, timeout: float) -> None:
    """torch would retry too, but with long pauses and pages of C++ stack traces."""
    deadline, pause = time.monotonic() + timeout, _POLL_SECONDS
    while True:
        try:
            with socket.create_connection((address, layout.port), timeout=min(timeout, 10)) as probe:
                if probe.getsockname() != probe.getpeername():  # TCP lets a socket connect to itself
                    return
        except OSError as error:
            if time.monotonic() > deadline:
                raise RankFailedError(
                    f"rank {layout.topology.rank} timed out: rank 0 is missing. It was awaited for {timeout:g} s at "
                    f"{address}:{layout.port} ({error}). Check that it was started, and that MASTER_ADDR and "
                    "MASTER_PORT name its host on every node.",
                    0,
                ) from None
        time.sleep(pause)
        pause = min(1.0, pause * 1.3)


def _prove_identity(store: dist.Store, layout: Layout) -> str:
    """The name of the job's part of the store, which only its own ranks can work out. Others touch nothing of it."""
    secret = f"{layout.identity} {os.environ.get('RANKWISE_JOB_KEY', '')}".encode(errors="surrogateescape")

    def signed(text: str) -> str:
        return hmac.new(secret, text.encode(), "sha256").hexdigest()

    if layout.topology.rank == 0:  # of two that claim to be, the first is heard; both are refused when they check in
        nonce = secrets.token_hex(16)
        store.compare_set("rankwise/job", "", f"{nonce} {signed(nonce)}")
    nonce, _, signature = fetch(store, "rankwise/job").partition(" ")
    if signature != signed(nonce):
        raise ConfigurationError(
            f"Rank {layout.topology.rank} found another job at {layout.address}:{layout.port}, and leaves it alone. "
            "Give each job its own MASTER_PORT, or unset it. If it is the same job, give all its nodes the same "
            "RANKWISE_JOB_KEY, and start them with one srun or mpirun."
        )
    return signed(f"store {nonce}")[:32]


def _name_attempt(store: dist.Store, layout: Layout) -> str:
    """A name that no earlier attempt had: torchrun's store outlives a restart, and holds the dead ranks' addresses.

    Its restart count will not do, since each agent has its own. A new ticket can be answered only by a live rank zero.
    """
    if layout.topology.rank != 0:
        name = store.get(f"rankwise/ticket{store.add('rankwise/tickets', 1)}").decode()
        store.add(f"rankwise/{name}", 1)
        return name
    name, own = secrets.token_hex(8), store.clone()  # type: ignore[attr-defined]

    def answer_tickets() -> None:
        answered = 0
        while threading.main_thread().is_alive() and own.add(f"rankwise/{name}", 0) < layout.topology.world_size - 1:
            drawn = own.add("rankwise/tickets", 0)
            for ticket in range(answered + 1, drawn + 1):
                own.set(f"rankwise/ticket{ticket}", name)
            answered = drawn
            time.sleep(_POLL_SECONDS)

    threading.Thread(target=answer_tickets, name="rankwise-rendezvous", daemon=True).start()
    return name


def fetch(store: dist.Store, key: str) -> str:
    """Wait for a key. Called through here, the watchdog sees that the rank is waiting."""
    return store.get(key).decode()
