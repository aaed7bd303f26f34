"""Many ranks as threads of one process, over a transport that counts what gloo would have to carry."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor

from rankwise.clusters.base import Layout, Topology
from rankwise.collectives import Collective
from rankwise.context import RankContext
from rankwise.options import Options

_PATIENCE_SECONDS = 120
_FOLDS = {"sum": torch.sum, "min": torch.amin, "max": torch.amax, "product": torch.prod}


class Cost(NamedTuple):
    received: float
    """Bytes."""
    hops: float
    """Messages that must follow one another."""
    seconds: float
    """Of the processor, outside the transport."""


class Network:
    def __init__(self, size: int) -> None:
        self.size = size
        self.turn = threading.Lock()  # one rank runs at a time: a thousand would spend their time on the GIL
        self.mail: list[dict[int, SimpleQueue[Tensor]]] = [defaultdict(SimpleQueue) for _ in range(size)]
        self.table: list[Tensor] = [torch.empty(0)] * size
        self.stacked = torch.empty(0)
        self.gate = threading.Barrier(size, self._stack, _PATIENCE_SECONDS)

    def _stack(self) -> None:
        self.stacked = torch.stack(self.table)


class SimulatedCollective(Collective):
    """As in gloo, a reduction and a gather to all go round a ring, and a broadcast goes down a tree."""

    can_shift = True

    def __init__(self, rank: int, network: Network) -> None:
        super().__init__(rank, network.size, torch.device("cpu"))
        self._network = network
        self._received = self._hops = 0
        self._seconds_away = 0.0

    def cost(self) -> Cost:
        return Cost(self._received, self._hops, time.thread_time() - self._seconds_away)

    @contextmanager
    def _away(self, received: int, hops: int) -> Iterator[None]:
        self._received, self._hops, start = self._received + received, self._hops + hops, time.thread_time()
        self._network.turn.release()
        try:
            yield
        finally:
            self._network.turn.acquire()
            self._seconds_away += time.thread_time() - start

    def _meet(self, tensor: Tensor, received: int, hops: int) -> Tensor:
        self._network.table[self.rank] = tensor
        with self._away(received, hops):
            self._network.gate.wait()
            return self._network.stacked

    def _barrier(self) -> None:
        self._all_reduce(torch.zeros(1), "sum")

    def _all_reduce(self, tensor: Tensor, op: str) -> None:
        tensor.copy_(_FOLDS[op](self._meet(tensor, 2 * tensor.nbytes, 2 * (self.size - 1)), 0))

    def _all_gather(self, tensor: Tensor) -> Tensor:
        return self._meet(tensor, (self.size - 1) * tensor.nbytes, self.size - 1)

    def _gather_on_first(self, tensor: Tensor) -> Tensor | None:
        stacked = self._meet(tensor, 0 if self.rank else (self.size - 1) * tensor.nbytes, 1)
        return None if self.rank else stacked

    def _broadcast(self, tensor: Tensor, src: int) -> None:
        received = 0 if self.rank == src else tensor.nbytes
        tensor.copy_(self._meet(tensor, received, (self.size - 1).bit_length())[src])

    def _shift(self, tensor: Tensor, distance: int) -> Tensor:
        mail = self._network.mail
        mail[(self.rank - distance) % self.size][distance].put(tensor.clone())
        box = mail[self.rank][distance]
        with self._away(tensor.nbytes, 1):
            return box.get(timeout=_PATIENCE_SECONDS)


def on_simulated_ranks(size: int, work: Callable[[RankContext], object]) -> list:
    """What ``work`` returns on each rank."""
    network = Network(size)

    def run(rank: int) -> object:
        layout = Layout(topology=Topology(rank=rank, world_size=size, node_rank=rank, num_nodes=size))
        alone = RankContext.alone(layout, torch.device("cpu"), Options())
        with network.turn:
            try:
                context = RankContext(**vars(alone) | {"world": SimulatedCollective(rank, network)})
                return work(context.joined((rank, size), splits_batch=False))
            except BaseException:
                network.gate.abort()
                raise

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def costs(size: int, prepare: Callable[[RankContext], Callable[[], object]]) -> list[Cost]:
    """What each rank spends on the call that ``prepare`` returns."""

    def measure(context: RankContext) -> Cost:
        call = prepare(context)
        before = context.world.cost()
        call()
        return Cost(*(now - then for now, then in zip(context.world.cost(), before, strict=True)))

    return on_simulated_ranks(size, measure)
