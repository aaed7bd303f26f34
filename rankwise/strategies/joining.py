"""A rank's way into its job, and out of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
import torch.distributed as dist

from rankwise.clusters.membership import Membership, forget_other_jobs
from rankwise.collectives.check_in import Admission, check_in
from rankwise.collectives.compat import BORROWED
from rankwise.collectives.interfaces import using_interface_of
from rankwise.collectives.rendezvous import Rendezvous, close_store
from rankwise.collectives.torch_group import uses_nccl
from rankwise.health import supervision
from rankwise.plan import Plan
from rankwise.rank_zero import set_thread_rank


def placed(plan: Plan, rendezvous: Rendezvous) -> Plan:
    """The plan as it holds in this rank. Only now is it known where a remote launcher has put the ranks."""
    if not plan.remote:
        return plan
    layout = replace(rendezvous.layout, external=True)
    devices = list(range(layout.topology.local_size))
    if rendezvous.device is not None:
        devices[layout.topology.local_rank] = rendezvous.device
    return replace(plan, layout=layout, devices=tuple(devices), threads=layout.cores)


@contextmanager
def as_rank(plan: Plan, rendezvous: Rendezvous) -> Iterator[torch.device]:
    """Tell this process which rank it is, pin its device, and keep a watchdog beside it."""
    topology = rendezvous.layout.topology
    with _for_one_launch(rendezvous) if plan.remote else nullcontext():
        if rendezvous.is_thread:
            set_thread_rank(topology.rank)
        elif topology.world_size > 1:
            os.environ.update(Membership(plan.cluster, plan.layout if plan.remote else rendezvous.layout).variables())
        if plan.threads is not None:
            torch.set_num_threads(plan.threads)
        BORROWED.require()
        had_group, index = dist.is_initialized(), plan.devices[topology.local_rank]
        try:
            with supervision.supervised(rendezvous, plan.options):
                wanted = _exclusive_devices(plan, index)
                is_exempt = rendezvous.is_thread or plan.distributed_type == "single_device"
                kind = "" if plan.options.process_group_backend else plan.accelerator
                admission = Admission() if is_exempt else check_in(rendezvous, kind, wanted, plan.options.timeout)
                if len(wanted) > 1 and admission.device is not None:
                    index = admission.device
                with using_interface_of(admission.address):
                    yield plan.parts.accelerator.activate(plan, index)
        finally:
            # A job of several ranks lasts until the processes end. A group of one would only block the next plan.
            if topology.world_size == 1 and dist.is_initialized() and not had_group:
                dist.destroy_process_group()


def _exclusive_devices(plan: Plan, index: int) -> list[tuple[int, str]]:
    """The devices of which this rank needs one to itself: the plan's or, where a scheduler has bound several, any."""
    accelerator = plan.parts.accelerator
    if plan.world_size == 1 or not uses_nccl(plan.options.process_group_backend or accelerator.backend):
        return []
    is_guess = plan.layout.devices_are_bound and len(set(plan.devices)) < len(plan.devices)
    indices = dict.fromkeys([index, *range(accelerator.count() if is_guess else 0)])
    return [(each, hardware) for each in indices if (hardware := accelerator.hardware_id(each))]


@contextmanager
def _for_one_launch(rendezvous: Rendezvous) -> Iterator[None]:
    """A remote launcher's worker is not ours to end, and may serve another job next."""
    before, failure = dict(os.environ), None
    forget_other_jobs(os.environ)
    try:
        yield
        if (cause := supervision.await_others()) is not None:
            raise cause.error()
    except BaseException as error:
        failure = None if supervision.is_orderly(error) else error
        raise
    finally:
        supervision.leave(failure)
        close_store(rendezvous.layout)
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
