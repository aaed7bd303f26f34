"""A DistributedDataParallel communication hook for CPU ranks on several nodes."""

# DDP checks a hook's annotations at run time, so this module must not postpone them.
import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from rankwise.collectives.shared_memory import SharedMemory
from rankwise.collectives.shared_memory_hook import ends_a_pass
from rankwise.collectives.torch_group import TorchCollective, gloo_group, subgroup
from rankwise.errors import RankwiseError

_SECONDS_TO_END = 1.0
_FINISH = "the backward pass has no more buckets"


@dataclass
class _Bucket:
    gradients: torch.Tensor
    averaged: torch.futures.Future[torch.Tensor]
    transfer: dist.Work | None = None


class NodeAverager:
    """Sums each bucket within the node, through shared memory, and sends only that sum to the other nodes.

    A ring through all ranks would take a bucket over a link between two nodes up to twice each way, and this does once.
    A thread takes the buckets in turn, so that backward goes on meanwhile.
    """

    def __init__(self, node: SharedMemory | None, first_ranks: TorchCollective, world_size: int) -> None:
        self._node, self._first_ranks, self._world_size = node, first_ranks, world_size
        self._jobs: SimpleQueue[_Bucket | str | None] = SimpleQueue()
        self.error: Exception | None = None
        """What has ended the averaging. The reducer passes on only its text."""
        self._thread = threading.Thread(target=self._work, name="rankwise-gradients", daemon=True)
        self._thread.start()

    @classmethod
    def open(cls, world: TorchCollective, node_rank: int, timeout: float) -> "NodeAverager | None":
        """Collective: None on every rank, unless some nodes have several ranks, and all those can share memory."""
        nodes = world.gather_objects(node_rank)
        if not 1 < len(set(nodes)) < world.size:
            return None
        node, shared = subgroup(world, nodes, timeout), None
        if node.size > 1:
            shared = SharedMemory.open(node, world.timeout or timeout, _raise_out_of_step)
        if world.reduce(int(node.size > 1 and shared is None), "max"):
            return None
        return cls(shared, gloo_group(world, [nodes.index(each) for each in set(nodes)], timeout), world.size)

    def hook(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        gradients = bucket.buffer()
        if SharedMemory.carries(gradients):
            averaged: torch.futures.Future[torch.Tensor] = torch.futures.Future()
            self._jobs.put(_Bucket(gradients, averaged))
            averaged = averaged.then(lambda done: done.value())  # or the reducer would take an error for the result
        else:  # a sparse gradient
            averaged = allreduce_hook(cast(dist.ProcessGroup, dist.group.WORLD), bucket)
        if ends_a_pass(bucket):
            self._jobs.put(_FINISH)
        return averaged

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(_SECONDS_TO_END)  # after a failure it may wait for a rank that never comes

    def _work(self) -> None:
        under_way: list[_Bucket] = []
        for job in iter(self._jobs.get, None):
            if isinstance(job, _Bucket):
                under_way.append(job)
                self._unless_failed(self._send, job)
                continue
            for bucket in under_way:
                self._unless_failed(self._receive, bucket)
                if self.error is None:
                    bucket.averaged.set_result(bucket.gradients)
                else:
                    bucket.averaged.set_exception(self.error)  # type: ignore[arg-type]
            under_way.clear()

    def _unless_failed(self, stage: Callable[[_Bucket], None], bucket: _Bucket) -> None:
        try:
            if self.error is None:
                stage(bucket)
        except Exception as error:
            self.error = error

    def _send(self, bucket: _Bucket) -> None:
        if self._node is None:
            bucket.gradients.div_(self._world_size)
        else:
            self._node.all_reduce(bucket.gradients, "sum", divisor=self._world_size)
        if self._first_ranks.rank >= 0:
            bucket.transfer = dist.all_reduce(bucket.gradients, group=self._first_ranks.group, async_op=True)

    def _receive(self, bucket: _Bucket) -> None:
        if bucket.transfer is not None:
            bucket.transfer.wait()
        if self._node is not None:
            self._node.broadcast(bucket.gradients, 0)


def _raise_out_of_step() -> None:
    raise RankwiseError(
        "The ranks of this node are averaging different buckets of gradients, so they have different models or have "
        "made unequally many backward passes. Make every rank call backward equally often."
    )
