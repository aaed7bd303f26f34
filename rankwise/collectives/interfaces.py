"""Which network interface the job uses. gloo would take the address of the host's name, often loopback."""

import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def is_loopback(address: str) -> bool:
    # A host name does not count: Debian resolves a machine's own name to loopback, and other nodes do not.
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def source_address(peer: str) -> str | None:
    """This host's address on the route to ``peer``. Connecting a datagram socket sends nothing."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
    return None


def address_on_chosen_interface(host: str) -> tuple[socket.AddressFamily, str] | None:
    """``host``'s address, if it lies on an interface that the job was told to use. Otherwise ranks come by another."""
    chosen = [os.environ.get(name, "").removeprefix("=") for name in _VARIABLES]
    prefixes = tuple(name for names in chosen if not names.startswith("^") for name in names.split(",") if name)
    with suppress(OSError):
        for family, *_, (address, *_) in socket.getaddrinfo(host, 1, type=socket.SOCK_STREAM) if prefixes else ():
            if not is_loopback(str(address)) and _interface_of(str(address)).startswith(prefixes):
                return family, str(address)
    return None


@contextmanager
def using_interface_of(address: str | None) -> Iterator[None]:
    """For every group made in the block, unless the user has chosen. A job that is submitted later inherits nothing."""
    added = {name: value for name, value in _variables_for(address).items() if not os.environ.get(name)}
    os.environ.update(added)
    try:
        yield
    finally:
        for name, value in added.items():
            if os.environ.get(name) == value:
                del os.environ[name]


def _variables_for(address: str | None) -> dict[str, str]:
    if address is not None and is_loopback(address):
        return dict.fromkeys(_VARIABLES, LOOPBACK_INTERFACE)
    if address is None or os.environ.get("GLOO_SOCKET_IFNAME"):
        return {}
    name = _interface_of(address)
    return {"GLOO_SOCKET_IFNAME": name} if name else {}  # NCCL avoids loopback, and prefers the fastest network


def _interface_of(address: str) -> str:
    for name, assigned in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == address.partition("%")[0] for each in assigned):
            return str(name)
    return ""
