"""A DistributedDataParallel communication hook over shared memory."""

# DDP checks a hook's annotations at run time, so this module must not postpone them.
import torch
import torch.distributed as dist

from rankwise.collectives.shared_memory import SharedMemory

_GRADIENT_TAG = -1


def average_bucket(shared: SharedMemory, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages at once: on the CPU there is no idle hardware for communication to overlap with."""
    gradients = bucket.buffer()
    if shared.carries(gradients):
        shared.all_reduce(gradients, "sum", tag=_GRADIENT_TAG, divisor=shared.segment.size)
    else:  # a sparse gradient
        dist.all_reduce(gradients.div_(shared.segment.size))
    done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    done.set_result(gradients)
    return done
