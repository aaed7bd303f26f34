"""One launch's work on its way to other machines, and what each rank sends back."""

from __future__ import annotations

import io
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from types import ModuleType
from typing import Any, NoReturn

import torch

from rankwise.clusters.base import Layout, Topology
from rankwise.collectives.rendezvous import Rendezvous
from rankwise.diagnostics import causes, stacks
from rankwise.diagnostics.causes import Cause
from rankwise.errors import ConfigurationError
from rankwise.health import supervision
from rankwise.health.watchdog import ExitPolicy, Watchdog
from rankwise.launchers import streams
from rankwise.launchers.base import Work
from rankwise.launchers.inheritance import Inheritance


@dataclass(frozen=True, kw_only=True)
class RankReport:
    """How one rank ended. For a worker that was lost, the launcher makes one with a cause of kind "died"."""

    rank: int
    result: bytes | None = field(default=None, repr=False)
    """Rank zero's, pickled."""
    cause: Cause | None = None
    """Why the job failed, as far as this rank knows. Its process may be unusable then, and must be ended."""
    exit: SystemExit | None = None
    """How it left in good order, after a preemption for example."""


@dataclass(kw_only=True)
class RemoteJob:
    """Made in the caller, and sent to every worker."""

    work: bytes = field(repr=False)
    name: str | None
    """What the checkpoints of a job that can restart know it by."""
    attempt: int = 0
    """How often it has been restarted."""
    inheritance: Inheritance = field(default_factory=Inheritance)
    arguments: list[str] = field(default_factory=lambda: list(sys.argv))
    folder: str = field(default_factory=os.getcwd)
    search_path: list[str] = field(default_factory=lambda: [os.path.abspath(entry) for entry in sys.path])
    launch_site: str = field(default_factory=stacks.user_line)

    def layouts(self, nodes: Sequence[str], address: str, cores: int | None = None) -> list[Layout]:
        """Each rank's layout but for the port, from each rank's node. A node's ranks must be consecutive."""
        sizes, order = Counter(nodes), list(dict.fromkeys(nodes))
        topologies = [
            Topology(
                rank=rank,
                world_size=len(nodes),
                local_rank=rank - nodes.index(node),
                local_size=sizes[node],
                node_rank=order.index(node),
                num_nodes=len(order),
            )
            for rank, node in enumerate(nodes)
        ]
        return [
            Layout(topology=each, external=True, address=address, cores=cores, job_id=self.name, requeues=self.attempt)
            for each in topologies
        ]

    def run(self, rendezvous: Rendezvous, pickler: ModuleType) -> RankReport:
        """Be one rank, once. The work gets a thread, so that this returns even from a collective that never ends."""
        rank = rendezvous.layout.topology.rank
        reports: SimpleQueue[RankReport] = SimpleQueue()
        supervision.set_exit_policy(policy := _Reporting(reports.put))

        def work() -> None:
            try:
                with self._as_in_caller():
                    result = self._take_work()(rendezvous)
                    report = RankReport(rank=rank, result=_packed_result(result, pickler) if rank == 0 else None)
            except BaseException as error:
                if isinstance(error, SystemExit) and supervision.is_orderly(error):
                    report = RankReport(rank=rank, exit=error)
                else:
                    report = RankReport(rank=rank, cause=policy.cause or causes.raised(error, rank))
            streams.flush([*streams.open_files(), sys.stdout, sys.stderr])
            reports.put(report)

        threading.Thread(target=work, name="rankwise-rank", daemon=True).start()
        return reports.get()

    def _take_work(self) -> Work:
        packed, self.work = self.work, b""  # it is as large as the model
        try:
            work: Work = unpack(packed)
        except (AttributeError, ImportError) as error:
            raise ConfigurationError(
                f"A worker cannot find part of its work: {error}. Install your modules and their requirements on "
                "every node, or send them along, as Ray's runtime_env and Spark's addPyFile do."
            ) from error
        self.inheritance.restore()
        return work

    @contextmanager
    def _as_in_caller(self) -> Iterator[None]:
        """A restarted job finds its checkpoints by the command line, and a worker's own differs at every start."""
        arguments, sys.argv = sys.argv, self.arguments
        stacks.launch_site = self.launch_site
        sys.path += [entry for entry in self.search_path if entry not in sys.path and os.path.exists(entry)]
        with suppress(OSError):  # this machine may not have the folder
            os.chdir(self.folder)
        try:
            yield
        finally:
            sys.argv = arguments


class _Reporting(ExitPolicy):
    """The caller raises the cause, once. A rank that just exited would look like a lost worker, and be retried."""

    def __init__(self, send: Callable[[RankReport], None]) -> None:
        self._send = send
        self.cause: Cause | None = None

    def job_is_lost(self, cause: Cause) -> None:
        self.cause = cause

    def at_exit(self, watchdog: Watchdog) -> None:
        """The report is on its way."""

    def abandon(self, cause: Cause, rank: int) -> NoReturn:
        self._send(RankReport(rank=rank, cause=cause))
        while True:  # until the launcher ends this process
            threading.Event().wait()


def pack(value: object, pickler: ModuleType) -> bytes:
    """``pickler`` is a cloudpickle, which sends a script's or a notebook's classes along."""
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=pickler, pickle_protocol=4)  # the default has no room for 4 GB
    return buffer.getvalue()


def unpack(packed: bytes) -> Any:
    """Onto the CPU: the other side's GPUs are not this side's."""
    return torch.load(io.BytesIO(packed), map_location="cpu", weights_only=False)


def _packed_result(result: object, pickler: ModuleType) -> bytes:
    try:
        return pack(result, pickler)
    except Exception as error:
        raise ConfigurationError(
            f"The first rank's result goes back to the caller, but pickling it failed: {error}. "
            "Return tensors and plain data, such as a state_dict."
        ) from error
