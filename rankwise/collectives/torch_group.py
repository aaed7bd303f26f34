"""Collectives over torch.distributed."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import timedelta
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.clusters.sagemaker import import_smddp
from rankwise.collectives.base import Collective, SerialCollective
from rankwise.collectives.rendezvous import AFTER_THE_WATCHDOG, LONGEST_SUSPENSION, Rendezvous, fresh_store
from rankwise.collectives.shared_memory import SharedMemory
from rankwise.diagnostics.activity import operation
from rankwise.errors import ConfigurationError, RankwiseError

_SHIFT_TAG = 0x72616E6B  # the group may be a user's, with messages of their own under way
_world: TorchCollective | None = None  # mirrors torch's own process-wide default group
# A fork has none of gloo's threads, and a group that it freed would wait for them for ever.
_inherited: list[TorchCollective | None] = []
os.register_at_fork(after_in_child=lambda: _inherited.append(_world))


class TorchCollective(Collective):
    """A torch process group for device tensors, and shared memory or a gloo group for CPU tensors.

    Where ``cpu_group`` carries none, as a user's NCCL group does not, they travel by way of the device.
    """

    def __init__(
        self, device: torch.device, group: dist.ProcessGroup | None, cpu_group: dist.ProcessGroup | None = None
    ) -> None:
        super().__init__(dist.get_rank(group), dist.get_world_size(group), device)
        self.group = group
        self.cpu_group = cpu_group or group
        self.shared: SharedMemory | None = None
        self.timeout: float | None = None
        self.subgroups: dict[tuple[object, ...], TorchCollective] = {}
        self.owns_default_group = False
        self._default_group = dist.group.WORLD
        self._carries_cpu = self.rank < 0 or "cpu:" in dist.get_backend_config(self.cpu_group)

    @property
    def is_open(self) -> bool:
        return dist.is_initialized() and dist.group.WORLD is self._default_group

    def change_timeout(self, seconds: float) -> None:
        """For a later launch, whose groups were made for the first."""
        self.timeout = seconds
        for group in (self.group, self.cpu_group):
            if group is not None and self.rank >= 0:
                set_timeout(group, seconds)
        for part in self.subgroups.values():
            part.change_timeout(seconds)
        if self.shared is not None:
            self.shared.segment.timeout = seconds

    def _group_for(self, tensor: Tensor) -> dist.ProcessGroup | None:
        if not self.is_open:
            raise RankwiseError(
                "A collective was called after the process group had been destroyed. "
                "Call torch.distributed.destroy_process_group() only once the ranks have nothing left to exchange."
            )
        return self.cpu_group if tensor.is_cpu else self.group

    def _sendable(self, tensor: Tensor) -> Tensor:
        return tensor if self._carries_cpu or not tensor.is_cpu else tensor.to(self.device)

    def _shared_for(self, tensor: Tensor) -> SharedMemory | None:
        return self.shared if self.shared is not None and self.shared.carries(tensor) and self.is_open else None

    def reduce_numbers(
        self, numbers: Sequence[float], op: str, dtype: torch.dtype, *, reported_as: str | None = None
    ) -> list[Any]:
        if self.shared is None or not (self.shared.holds_numbers(len(numbers)) and self.is_open):
            return super().reduce_numbers(numbers, op, dtype, reported_as=reported_as)
        with operation(reported_as, waits=True) if reported_as else self._operation("reduce"):
            self._label(op, dtype, (len(numbers),))
            return self.shared.reduce_numbers(numbers, op, dtype, tag=self.tag)

    def _barrier(self) -> None:
        self._all_reduce(torch.zeros(1, dtype=torch.int32, device="cpu"), "sum")

    def _all_reduce(self, tensor: Tensor, op: str) -> None:
        if shared := self._shared_for(tensor):
            shared.all_reduce(tensor, op, tag=self.tag)
        else:
            sent = self._sendable(tensor)
            dist.all_reduce(sent, getattr(dist.ReduceOp, op.upper()), group=self._group_for(sent))
            if sent is not tensor:
                tensor.copy_(sent)

    def _all_gather(self, tensor: Tensor) -> Tensor:
        if shared := self._shared_for(tensor):
            return shared.all_gather(tensor, tag=self.tag)
        sent = self._sendable(tensor)
        # gloo's worker threads cannot write to tensors made under inference_mode.
        with torch.inference_mode(False):
            stacked = torch.empty((self.size, *tensor.shape), dtype=tensor.dtype, device=sent.device)
            rows = list(stacked.unbind())
        dist.all_gather(rows, sent, group=self._group_for(sent))
        return stacked if sent is tensor else stacked.cpu()

    def _gather_on_first(self, tensor: Tensor) -> Tensor | None:
        if not self.can_shift:
            return self._all_gather(tensor)
        with torch.inference_mode(False):
            stacked = tensor.new_empty((self.size, *tensor.shape)) if self.rank == 0 else None
            rows = None if stacked is None else list(stacked.unbind())
        dist.gather(tensor, rows, group=self._group_for(tensor), group_dst=0)
        return stacked

    @property
    def can_shift(self) -> bool:
        return self.shared is None and self.is_open and "cpu:gloo" in dist.get_backend_config(self.cpu_group)

    def _shift(self, tensor: Tensor, distance: int) -> Tensor:
        received = torch.empty_like(tensor)
        for work in (
            dist.irecv(received, group=self.cpu_group, tag=_SHIFT_TAG, group_src=(self.rank + distance) % self.size),
            dist.isend(tensor, group=self.cpu_group, tag=_SHIFT_TAG, group_dst=(self.rank - distance) % self.size),
        ):
            assert work is not None
            work.wait()
        return received

    def _broadcast(self, tensor: Tensor, src: int) -> None:
        if shared := self._shared_for(tensor):
            shared.broadcast(tensor, src, tag=self.tag)
        else:
            sent = self._sendable(tensor)
            dist.broadcast(sent, group=self._group_for(sent), group_src=src)
            if sent is not tensor:
                tensor.copy_(sent)


def join_world(
    rendezvous: Rendezvous, device: torch.device, *, backend: str, timeout: float, shared_memory: bool = True
) -> TorchCollective:
    """The collective of all ranks. Creates torch's default group, or adopts one that exists already."""
    global _world  # noqa: PLW0603
    topology = rendezvous.layout.topology
    limit = timeout + AFTER_THE_WATCHDOG
    if is_adopted := dist.is_initialized():
        _check_adoptable(rendezvous, device, backend)
    else:
        if backend == "smddp":
            import_smddp()
        dist.init_process_group(
            backend,
            store=fresh_store(rendezvous, "group", timeout),
            rank=topology.rank,
            world_size=topology.world_size,
            timeout=_patience(backend, limit),
            device_id=device if uses_nccl(backend) and device.type == "cuda" else None,
        )
    if _world is None or not _world.is_open:
        # A group of our own, so that a stray barrier can never pair up with an engine's gradient reduction.
        _world = TorchCollective(
            device, dist.group.WORLD, dist.new_group(backend="gloo", timeout=_patience("gloo", limit))
        )
        _world.owns_default_group = not is_adopted
    elif _world.timeout != limit:
        _world.change_timeout(limit)
    _world.device, _world.timeout = device, limit
    if not shared_memory:
        _world.shared = None
    elif _world.shared is None and topology.num_nodes == 1 and topology.world_size > 1:
        _world.shared = SharedMemory.open(_world, limit, _world.mismatched)
    _world.compares_tags = _world.shared is not None
    return _world


def subgroup(world: Collective, colours: Sequence[int], timeout: float) -> Collective:
    """Collective: the ranks that have this rank's colour, given every rank's."""
    by_colour = sorted(range(len(colours)), key=colours.__getitem__)
    members = [list(ranks) for _, ranks in groupby(by_colour, colours.__getitem__)]
    if len(members) in (1, world.size):
        return world if len(members) == 1 else SerialCollective(world.device)
    known = world.subgroups if isinstance(world, TorchCollective) else {}  # they outlive a launch, as the world does
    if (key := tuple(colours)) not in known:
        limit = timeout + AFTER_THE_WATCHDOG
        group, _ = dist.new_subgroups_by_enumeration(members, timeout=_patience(dist.get_backend(), limit))
        cpu_group, _ = dist.new_subgroups_by_enumeration(members, timeout=_patience("gloo", limit), backend="gloo")
        known[key] = TorchCollective(world.device, group, cpu_group)
    return known[key]


def gloo_group(world: TorchCollective, ranks: Sequence[int], timeout: float) -> TorchCollective:
    """Collective: a group of ``ranks`` that no ``subgroup`` shares. Its rank is -1 on the others."""
    if (key := ("gloo", *sorted(ranks))) not in world.subgroups:
        group = dist.new_group(list(ranks), _patience("gloo", timeout + AFTER_THE_WATCHDOG), backend="gloo")
        world.subgroups[key] = TorchCollective(world.device, group)
    return world.subgroups[key]


def set_timeout(group: dist.ProcessGroup, seconds: float) -> None:
    group.set_timeout(_patience(dist.get_backend(group), seconds))


def _patience(backend: str, seconds: float) -> timedelta:
    # Only NCCL itself can tell a GPU that is stuck from one that is busy, so its limit has to stay.
    return timedelta(seconds=seconds + (LONGEST_SUSPENSION if backend == "gloo" else 0))


def uses_nccl(backend: str) -> bool:
    """Also as "cpu:gloo,cuda:nccl", and as "nccl2" and "nccl-legacy", the names of torch's two implementations."""
    return "nccl" in backend


def leave_world(*, failed: bool) -> None:
    """Destroy the default group, unless it is the user's own. With ``failed``, drop what NCCL has yet to finish."""
    global _world
    world, _world = _world, None
    if world is not None and world.is_open and world.owns_default_group:
        for group in list(dist.distributed_c10d._world.pg_map) if failed else ():
            group.abort()
        dist.destroy_process_group()


def _check_adoptable(rendezvous: Rendezvous, device: torch.device, backend: str) -> None:
    topology = rendezvous.layout.topology
    found = (dist.get_rank(), dist.get_world_size())
    if found != (topology.rank, topology.world_size):
        raise ConfigurationError(
            f"The plan makes this process rank {topology.rank} of {topology.world_size}, but a process group exists "
            f"in which it is rank {found[0]} of {found[1]}. Call torch.distributed.destroy_process_group() first."
        )
    if backend not in dist.get_backend_config():
        raise ConfigurationError(
            f"The plan needs the {backend!r} back end for {device.type}, but a {dist.get_backend()!r} process group "
            f"exists. Destroy it first, or pass process_group_backend={dist.get_backend()!r}."
        )
