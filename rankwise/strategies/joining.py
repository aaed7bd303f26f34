"""A rank's way into its job, and out of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from rankwise.clusters.membership import Membership
from rankwise.collectives.rendezvous import Rendezvous
from rankwise.health.supervision import supervised
from rankwise.plan import Plan
from rankwise.rank_zero import set_thread_rank


@contextmanager
def as_rank(plan: Plan, rendezvous: Rendezvous) -> Iterator[torch.device]:
    """Tell this process which rank it is, pin its device, and keep a watchdog beside it."""
    topology = rendezvous.layout.topology
    if rendezvous.is_thread:
        set_thread_rank(topology.rank)
    elif topology.world_size > 1:
        os.environ.update(Membership(plan.cluster, rendezvous.layout).variables())
    device = plan.parts.accelerator.activate(plan, plan.devices[topology.local_rank])
    if plan.threads is not None:
        torch.set_num_threads(plan.threads)
    had_group = dist.is_initialized()
    try:
        with supervised(rendezvous, plan.options):
            yield device
    finally:
        # A job of several ranks lasts until the processes end. A group of one would only block the next plan.
        if topology.world_size == 1 and dist.is_initialized() and not had_group:
            dist.destroy_process_group()
