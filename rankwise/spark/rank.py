"""The process in which a rank runs, on an executor."""

import atexit
import multiprocessing
import os
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

import torch
from pyspark import cloudpickle

from rankwise.clusters.base import Layout
from rankwise.collectives.rendezvous import Rendezvous, reserve
from rankwise.diagnostics import causes
from rankwise.errors import ConfigurationError
from rankwise.launchers import parent_pipe, streams
from rankwise.launchers.remote_job import RankReport, RemoteJob
from rankwise.spark import gpus
from rankwise.spark.channel import Listening


class Assignment(NamedTuple):
    layout: Layout
    executor: str
    gpu: str | None


def run_rank(task: Connection, stdout: Connection, stderr: Connection) -> NoReturn:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent_pipe.die_with_parent(parent.sentinel)  # Spark cancels a task by killing its worker
    streams.adopt(os.dup(stdout.fileno()), os.dup(stderr.fileno()))
    job: RemoteJob = task.recv()
    assignment: Assignment = task.recv()
    rank = assignment.layout.topology.rank
    try:
        rendezvous = _take_place(assignment)
    except ConfigurationError as error:
        report = RankReport(rank=rank, cause=causes.raised(error, rank))
    else:
        if rank == 0:
            task.send(Listening(rendezvous.layout.port))
        report = job.run(rendezvous, cloudpickle)
    task.send(report)
    if report.cause is None:
        atexit._run_exitfuncs()  # loggers upload their last records there
    os._exit(0)


def _take_place(assignment: Assignment) -> Rendezvous:
    if assignment.gpu is not None:
        os.environ[gpus.VARIABLE] = assignment.gpu
        if not torch.cuda.device_count():
            raise ConfigurationError(
                f"Spark gave rank {assignment.layout.topology.rank} the GPU {assignment.gpu!r} of the executor at "
                f"{assignment.executor}, but torch sees no such device there, and all ranks must have the same device "
                "type. Check that executor's driver and its build of torch, or pass accelerator='cpu'."
            )
    reserved = reserve(assignment.layout)
    return Rendezvous(reserved.layout, reserved.listener, device=None if assignment.gpu is None else 0)
