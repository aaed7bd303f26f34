"""Letting some ranks go first, with or without a process group."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rankwise.clusters.base import Layout, Request, Topology
from rankwise.clusters.detection import detect_cluster
from rankwise.clusters.membership import Membership, own_environment
from rankwise.collectives.base import Collective
from rankwise.collectives.rendezvous import Rendezvous, fresh_store
from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError, RankFailedError
from rankwise.options import Options

_thread = threading.local()  # rank_zero_first() takes no strategy, so it finds the job here


def note_joined(collective: Collective, topology: Topology) -> None:
    """Record the job that the calling thread is a rank of."""
    _thread.pid, _thread.collective, _thread.topology = os.getpid(), collective, topology


@contextmanager
def rank_zero_first(*, per_node: bool = False) -> Iterator[None]:
    """Run the block on rank zero, then on the others: download once, then read the cache. Every rank must enter.

    With ``per_node``, each node's first rank goes first, for nodes that share no file system.
    """
    if getattr(_thread, "in_turn", False):  # an inner block's end would let the others in early
        yield
        return
    joined = getattr(_thread, "pid", None) == os.getpid() and _thread.collective.is_open
    _thread.in_turn = True
    try:
        with _through_group(_thread.collective, _thread.topology, per_node) if joined else _through_store(per_node):
            yield
    finally:
        _thread.in_turn = False


@contextmanager
def _through_group(collective: Collective, topology: Topology, per_node: bool) -> Iterator[None]:
    def meet(failure: str = "") -> list[str]:
        with operation("rank_zero_first", sealed=True):
            return collective.gather_objects(failure)

    if not _leads(topology, per_node):
        _raise_first(meet())
        yield
        return
    try:
        yield
    except Exception as error:
        meet(_describe(error, topology))
        raise
    _raise_first(meet())


@contextmanager
def _through_store(per_node: bool) -> Iterator[None]:
    layout = _running_job(per_node)
    if layout is None:
        yield
        return
    topology = layout.topology
    store = fresh_store(Rendezvous(layout), f"turn{topology.world_size}-", Options.parse({}, os.environ).timeout)
    key = f"node{topology.node_rank if per_node else 0}"
    failure = ""
    try:
        if not _leads(topology, per_node):
            with operation("rank_zero_first"):
                failure = store.get(key).decode()
            store.set(f"seen{topology.rank}", "")
            if failure:
                raise RankFailedError(failure, topology.rank - topology.local_rank if per_node else 0)
        yield
    except BaseException as error:
        failure = _describe(error, topology)
        raise
    finally:
        if _leads(topology, per_node):
            store.set(key, failure)
            store.set(f"seen{topology.rank}", "")
            if topology.rank == 0 and not layout.store_is_served and not failure:  # our exit would take the store along
                store.wait([f"seen{rank}" for rank in range(topology.world_size)])


def _running_job(per_node: bool) -> Layout | None:
    """None where there is nobody to wait for: the ranks that we start begin only after their leader has got here."""
    env = own_environment(os.environ)
    if (membership := Membership.read(env)) is not None:
        return None if membership.pending else membership.layout
    cluster = detect_cluster(env)[0]
    if cluster.name == "local":
        if per_node or env.get("NODE_RANK", "0") in ("", "0"):
            return None
        raise ConfigurationError(
            f"rank_zero_first() was entered on NODE_RANK={env['NODE_RANK']} before the launch, when the nodes do not "
            "know each other yet. Move it into the launched function or into setup(), or pass per_node=True."
        )
    layout = cluster.layout(env, Request())
    if layout.topology.world_size == 1 or (not layout.external and (per_node or layout.topology.num_nodes == 1)):
        return None
    if layout.port is None:
        raise ConfigurationError(
            f"rank_zero_first() was entered before the launch, and {cluster.name} gives the ranks no address to meet "
            "at. Move it into the launched function or into setup(), or set MASTER_ADDR and MASTER_PORT."
        )
    return layout


def _leads(topology: Topology, per_node: bool) -> bool:
    return (topology.local_rank if per_node else topology.rank) == 0


def _describe(error: BaseException, topology: Topology) -> str:
    return f"rank {topology.rank} failed inside rank_zero_first: {type(error).__name__}: {error}"


def _raise_first(failures: list[str]) -> None:
    for rank, failure in enumerate(failures):
        if failure:
            raise RankFailedError(failure, rank)
