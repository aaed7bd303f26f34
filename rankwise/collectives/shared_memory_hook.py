"""A DistributedDataParallel communication hook over shared memory."""

# DDP checks a hook's annotations at run time, so this module must not postpone them.
import torch
import torch.distributed as dist

from rankwise.collectives.shared_memory import SharedMemory

_GRADIENT_TAG = -1


def ends_a_pass(bucket: dist.GradBucket) -> bool:
    """A static graph's first buckets come after backward has ended, and none of them says that it is the last."""
    return bucket.is_last() or torch._C._current_graph_task_id() == -1


class BucketAverager:
    """Averages all buckets when the last is ready: on the CPU there is no idle hardware to overlap with.

    Earlier buckets become ready at different points on ranks that use different parameters. Waiting for one there
    would cross with the collectives that backward itself makes, as for synchronised BatchNorm.
    """

    def __init__(self, shared: SharedMemory) -> None:
        self._shared = shared
        self._ready: list[tuple[torch.Tensor, torch.futures.Future[torch.Tensor]]] = []

    def hook(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        averaged: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        self._ready[bucket.index() :] = [(bucket.buffer(), averaged)]  # drops what a failed backward left
        if ends_a_pass(bucket):
            ready, self._ready = self._ready, []
            for gradients, future in ready:
                self._average(gradients)
                future.set_result(gradients)
        return averaged

    def _average(self, gradients: torch.Tensor) -> None:
        ranks = self._shared.segment.size
        if self._shared.carries(gradients):
            self._shared.all_reduce(gradients, "sum", tag=_GRADIENT_TAG, divisor=ranks)
        else:  # a sparse gradient
            dist.all_reduce(gradients.div_(ranks))
