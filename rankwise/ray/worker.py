"""The actor that is one rank."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass

import ray

from rankwise.clusters.base import Layout
from rankwise.collectives.control import Flag
from rankwise.collectives.rendezvous import Rendezvous, reserve
from rankwise.health import preemption
from rankwise.launchers.remote_job import RankReport, RemoteJob


@dataclass(frozen=True)
class Location:
    node: str
    address: str
    gpu: str | None
    """As ``CUDA_VISIBLE_DEVICES`` names it."""


class Rank:
    def __init__(self) -> None:
        self._listener: socket.socket | None = None

    def locate(self) -> Location:
        gpu = next((str(each) for each in ray.get_gpu_ids()), None)
        return Location(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), gpu)

    def listen(self, layout: Layout) -> int | None:
        """Rank zero keeps the socket, so that a job beside this one cannot take the same port."""
        rendezvous = reserve(layout)
        self._listener = rendezvous.listener
        return rendezvous.layout.port

    def run(self, job: RemoteJob, layout: Layout, gpus: list[str]) -> RankReport:
        """``gpus`` are the job's on this node. Ray shows a rank only its own, and NCCL is faster if it sees all."""
        device = None
        if (own := self.locate().gpu) is not None:
            device = gpus.index(own)
            variable = "HIP_VISIBLE_DEVICES" if os.environ.get("HIP_VISIBLE_DEVICES") == own else "CUDA_VISIBLE_DEVICES"
            os.environ[variable] = ",".join(gpus)
        return job.run(Rendezvous(layout, self._listener, device=device), ray.cloudpickle)

    def preempt(self) -> None:
        """What SIGTERM does to a rank that has a main thread."""
        preemption.request(Flag.TERMINATE)
