"""Letting some ranks go first, with or without a process group."""

import itertools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rankwise.clusters.base import Request, Topology
from rankwise.clusters.detection import detect_cluster
from rankwise.clusters.membership import Membership
from rankwise.collectives.base import Collective
from rankwise.collectives.rendezvous import Seat, open_store
from rankwise.errors import RankFailedError
from rankwise.options import Options

_joined = threading.local()
_turns = itertools.count()


def note_joined(collective: Collective, topology: Topology) -> None:
    """Record the job that the calling thread is a rank of."""
    _joined.job = (collective, topology)


@contextmanager
def leaders_first(*, per_node: bool) -> Iterator[None]:
    collective, topology = getattr(_joined, "job", (None, None))
    if collective is None or not collective.is_open:
        with _through_store(per_node):
            yield
        return
    leads = (topology.local_rank if per_node else topology.rank) == 0
    if not leads:
        collective.barrier()
    yield
    if leads:
        collective.barrier()


@contextmanager
def _through_store(per_node: bool) -> Iterator[None]:
    membership = Membership.read(os.environ)
    layout = membership.layout if membership else detect_cluster(os.environ)[0].layout(os.environ, Request())
    if not layout.external or layout.topology.world_size == 1:
        yield  # the ranks that we start ourselves begin only after their leader has passed this point
        return
    topology = layout.topology
    store = open_store(Seat(layout), Options.parse({}, os.environ).timeout)
    key = f"turn{next(_turns)}/{topology.node_rank if per_node else 0}"
    if (topology.local_rank if per_node else topology.rank) != 0:
        if failure := store.get(key).decode():
            raise RankFailedError(failure)
        store.set(f"{key}/seen{topology.rank}", "")
        yield
        return
    try:
        yield
    except BaseException as error:
        store.set(key, f"rank {topology.rank} failed inside rank_zero_first: {error!r}")
        raise
    store.set(key, "")
    if not per_node:  # rank zero may serve the store, so it must not exit before the others have read it
        store.wait([f"{key}/seen{rank}" for rank in range(1, topology.world_size)])
