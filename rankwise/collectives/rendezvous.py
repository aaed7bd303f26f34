"""How ranks find each other: one key-value store a process, served by rank zero."""

from __future__ import annotations

import ipaddress
import os
import socket
from dataclasses import dataclass, replace
from datetime import timedelta

import torch.distributed as dist

from rankwise.clusters.base import LOOPBACK, Layout
from rankwise.errors import ConfigurationError

_stores: dict[tuple[int, str, int | None], dist.Store] = {}


@dataclass(frozen=True)
class Seat:
    """What a launcher hands a rank: its own layout and, on rank zero, the socket that is already listening."""

    layout: Layout
    listener: socket.socket | None = None
    is_thread: bool = False
    """True where several ranks share this process, which must then keep no rank in its environment."""


def stays_on_loopback(layout: Layout) -> bool:
    # A host name does not count: Debian resolves a machine's own name to loopback, and other nodes do not.
    try:
        return layout.topology.num_nodes == 1 or ipaddress.ip_address(layout.address).is_loopback
    except ValueError:
        return layout.address == "localhost"


def reserve(layout: Layout) -> Seat:
    """Open rank zero's socket before the others start, so that no other job can take the port in between."""
    if layout.topology.rank != 0 or layout.store_is_served:
        return Seat(layout)
    try:
        if stays_on_loopback(layout):
            listener = socket.create_server((LOOPBACK, layout.port or 0), backlog=socket.SOMAXCONN)
        else:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            listener = socket.create_server(
                ("", layout.port or 0), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN
            )
    except OSError as error:
        raise ConfigurationError(
            f"Rank 0 cannot listen on port {layout.port}: {error.strerror}. Set MASTER_PORT to a free port"
            + (", or unset it to let rankwise pick one." if layout.topology.num_nodes == 1 else " on every node.")
        ) from error
    return Seat(replace(layout, port=listener.getsockname()[1]), listener)


def open_store(seat: Seat, timeout: float) -> dist.Store:
    """The job's store. It lives as long as the process, so that later process groups can meet there too."""
    layout = seat.layout
    key = (os.getpid(), layout.address, layout.port)
    if key not in _stores:
        seat = seat if seat.listener else reserve(layout)
        layout, listener = seat.layout, seat.listener
        assert layout.port is not None
        store = dist.TCPStore(
            LOOPBACK if stays_on_loopback(layout) and not layout.store_is_served else layout.address,
            layout.port,
            is_master=listener is not None,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach() if listener else None,
        )
        # torchrun's store outlives a restart, and holds the dead ranks' addresses.
        _stores[key] = dist.PrefixStore(f"rankwise/attempt{layout.attempt}", store)
    return _stores[key]
