"""torch.distributed for XLA ranks, which torchmetrics and users' code call: gloo, with tensors copied via the host."""

from __future__ import annotations

import os
import threading
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.collectives.rendezvous import Rendezvous, fresh_store, stays_on_loopback
from rankwise.collectives.torch_group import join_world
from rankwise.containers import map_tensors

_BACKEND = "xla_through_host"
_installing = threading.Lock()  # torch's table of back ends belongs to the process, whose ranks may be threads


def _through_host(name: str, *, writes: bool = True) -> Any:
    """A process group's method. Those that write do so to the tensors in their first argument."""

    def method(self: _HostGroup, *args: Any, **kwargs: Any) -> Any:
        written: list[tuple[Tensor, Tensor]] = []

        def to_host(tensor: Tensor) -> Tensor:
            if tensor.is_cpu:
                return tensor
            written.append((tensor, tensor.detach().cpu()))
            return written[-1][1]

        first = map_tensors(to_host, args[:1])
        work = getattr(self.gloo, name)(*first, *map_tensors(Tensor.cpu, args[1:]), **kwargs)
        if written and writes:
            work.wait()
            for tensor, on_host in written:
                tensor.detach().copy_(on_host)
        return work

    return method


class _HostGroup(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self) -> str:
        return _BACKEND

    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> Any:
        return self._name

    allgather = _through_host("allgather")
    allreduce = _through_host("allreduce")
    alltoall_base = _through_host("alltoall_base")
    barrier = _through_host("barrier")
    broadcast = _through_host("broadcast")
    gather = _through_host("gather")
    recv = _through_host("recv")
    reduce = _through_host("reduce")
    scatter = _through_host("scatter")
    send = _through_host("send", writes=False)
    _allgather_base = _through_host("_allgather_base")
    _reduce_scatter_base = _through_host("_reduce_scatter_base")


def join_hosts(rendezvous: Rendezvous, timeout: float) -> dist.ProcessGroup | None:
    """Create the calling rank's default group, and return a gloo group of the same ranks for our own use."""
    with _installing:
        if _BACKEND not in dist.Backend.backend_list:
            dist.Backend.register_backend(_BACKEND, _HostGroup, devices=["cpu", "xla"])
            if rendezvous.is_thread:
                _give_each_thread_a_world()
    if not rendezvous.is_thread:
        return join_world(
            rendezvous, torch.device("cpu"), backend=_BACKEND, timeout=timeout, shared_memory=False
        ).cpu_group
    if stays_on_loopback(rendezvous.layout):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    topology, wait = rendezvous.layout.topology, timedelta(seconds=timeout)
    store = fresh_store(rendezvous, "group", timeout)
    dist.init_process_group(_BACKEND, store=store, rank=topology.rank, world_size=topology.world_size, timeout=wait)
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=wait))


def _give_each_thread_a_world() -> None:
    """A patch for the whole process, which runs nothing else: torch has no other way to keep several default groups."""
    from torch.testing._internal.distributed.multi_threaded_pg import ThreadLocalWorld

    dist.distributed_c10d._world = ThreadLocalWorld()  # type: ignore[assignment]
    torch._C._distributed_c10d._set_thread_isolation_mode(True)  # type: ignore[attr-defined]
