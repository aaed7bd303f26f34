"""Giving the same ranks both Horovod and torch.distributed, whichever of the two has the rendezvous."""

from __future__ import annotations

import math
import os
import socket
import threading
from dataclasses import replace
from importlib import import_module

from rankwise.clusters.base import LOOPBACK, Topology
from rankwise.clusters.membership import Membership
from rankwise.clusters.variables import master_port
from rankwise.collectives.interfaces import LOOPBACK_INTERFACE
from rankwise.collectives.rendezvous import (
    LONGEST_SUSPENSION,
    Rendezvous,
    address_of,
    fetch,
    fresh_store,
    reserve,
    stays_on_loopback,
)
from rankwise.errors import ConfigurationError
from rankwise.strategies.horovod import compat, library


def check_running_job(topology: Topology) -> None:
    if (running := library.running_as()) and running != (topology.rank, topology.world_size):
        raise ConfigurationError(
            f"The plan makes this process rank {topology.rank} of {topology.world_size}, but hvd.init() has already "
            f"made it rank {running[0]} of {running[1]}. Remove that call, since rankwise makes it once the ranks "
            f"exist, or start the script with `horovodrun -np {topology.world_size}`."
        )


def launcher_serves_horovod() -> bool:
    """False where an mpirun only looked like horovodrun's, and this Horovod cannot follow it."""
    return bool(os.environ.get("HOROVOD_RANK") or library.load().mpi_built())


def rendezvous_from_horovod(rendezvous: Rendezvous, timeout: float) -> Rendezvous:
    """Join the job that Horovod's own launcher started, and learn over it where rank zero awaits the others."""
    if library.running_as() is None:
        _init(timeout)
    check_running_job(rendezvous.layout.topology)
    if interface := os.environ.get("HOROVOD_GLOO_IFACE") or _interface_of_mpi():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if (membership := Membership.read(os.environ)) is not None:
        return Rendezvous(membership.layout)
    hvd = library.load()
    layout = replace(rendezvous.layout, topology=_with_true_nodes(rendezvous.layout.topology))
    listener = None
    if layout.topology.rank == 0:
        if layout.topology.num_nodes > 1:
            layout = replace(layout, address=os.environ.get("MASTER_ADDR") or _own_address(interface))
        if master_port(os.environ) is None:
            reserved = reserve(replace(layout, port=None))
            layout, listener = reserved.layout, reserved.listener
    address, port = hvd.broadcast_object((layout.address, layout.port), name="rankwise.address")
    return Rendezvous(replace(layout, address=address, port=port), listener)


def _interface_of_mpi() -> str | None:
    """horovodrun lists for NCCL the interfaces that connect all nodes, whichever MPI it uses."""
    present = {name for _, name in socket.if_nameindex()}
    return next((name for name in os.environ.get("NCCL_SOCKET_IFNAME", "").split(",") if name in present), None)


def _with_true_nodes(topology: Topology) -> Topology:
    """Horovod's cross rank skips the nodes that have fewer ranks, so it is no node rank."""
    host = os.environ.get("HOROVOD_HOSTNAME") or socket.gethostname()
    hosts = list(dict.fromkeys(library.load().allgather_object(host, name="rankwise.hosts")))
    return replace(topology, node_rank=hosts.index(host), num_nodes=len(hosts))


def _own_address(interface: str | None) -> str:
    """On the interface that Horovod's launcher found to connect all nodes."""
    psutil = import_module("psutil")  # Horovod requires it
    addresses = psutil.net_if_addrs().get(interface or "", [])
    return next((str(found.address) for found in addresses if found.family == socket.AF_INET), socket.gethostname())


def start_horovod(rendezvous: Rendezvous, timeout: float) -> None:
    """Do horovodrun's job for ranks that something else has started: rank zero serves Horovod's rendezvous."""
    before = {name: value for name, value in os.environ.items() if name.startswith("HOROVOD_")}
    if not library.insists_on_mpi():
        _prepare_gloo(rendezvous, timeout)
    _init(timeout + LONGEST_SUSPENSION)  # here the watchdog runs already, and keeps the time
    if rendezvous.layout.topology.world_size == 1:  # the caller goes on, and may start other jobs
        for name in [name for name in os.environ if name.startswith("HOROVOD_") and name not in before]:
            del os.environ[name]
        os.environ.update(before)


def _prepare_gloo(rendezvous: Rendezvous, timeout: float) -> None:
    # Also for one rank: a build with MPI would take MPI, which cannot start again after a shutdown.
    os.environ.update(HOROVOD_CONTROLLER="gloo", HOROVOD_CPU_OPERATIONS="gloo")
    layout, topology = rendezvous.layout, rendezvous.layout.topology
    on_loopback = stays_on_loopback(layout)
    if interface := os.environ.get("GLOO_SOCKET_IFNAME") or (LOOPBACK_INTERFACE if on_loopback else ""):
        os.environ.setdefault("HOROVOD_GLOO_IFACE", interface.split(",")[0])
    if topology.world_size > 1:
        store = fresh_store(rendezvous, "horovod", timeout)
        if topology.rank == 0:
            store.set("port", str(_serve_rendezvous(LOOPBACK if on_loopback else "")))
        if topology.local_rank == 0:
            store.set(f"node{topology.node_rank}", str(topology.local_size))
        sizes = [int(fetch(store, f"node{node}")) for node in range(topology.num_nodes)]
        os.environ.update(
            rank_variables(topology, sizes),
            HOROVOD_GLOO_RENDEZVOUS_ADDR=address_of(layout),
            HOROVOD_GLOO_RENDEZVOUS_PORT=fetch(store, "port"),
        )


def rank_variables(topology: Topology, node_sizes: list[int]) -> dict[str, str]:
    """What horovodrun would tell this rank, on nodes with ``node_sizes`` ranks."""
    peers = [node for node, size in enumerate(node_sizes) if size > topology.local_rank]
    return {
        "HOROVOD_HOSTNAME": f"node{topology.node_rank}",  # only a key that groups a node's ranks
        "HOROVOD_RANK": str(topology.rank),
        "HOROVOD_SIZE": str(topology.world_size),
        "HOROVOD_LOCAL_RANK": str(topology.local_rank),
        "HOROVOD_LOCAL_SIZE": str(topology.local_size),
        "HOROVOD_CROSS_RANK": str(peers.index(topology.node_rank)),
        "HOROVOD_CROSS_SIZE": str(len(peers)),
    }


def _serve_rendezvous(address: str) -> int:
    compat.HOROVOD.require()
    # Not through RendezvousServer, which always listens on every interface.
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    server = RendezvousHTTPServer((address, 0), RendezvousHandler, verbose=False)
    threading.Thread(target=server.serve_forever, name="horovod-rendezvous", daemon=True).start()
    return int(server.server_port)


def _init(timeout: float) -> None:
    # Horovod gives up on a silent peer after 30 s. Our watchdog says which rank it was, so it should come first.
    os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(math.ceil(timeout) + 30))
    library.load().init()
