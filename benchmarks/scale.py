"""What rankwise itself adds as a job grows: its real bookkeeping, driven by light simulated ranks.

python -m benchmarks.scale [--ranks 64 256 1024]
"""

import argparse
import io
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from dataclasses import asdict, replace
from functools import partial
from statistics import median
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.simulation import Cost, costs
from rankwise.checkpoints import directory, drafts
from rankwise.checkpoints.failures import reported
from rankwise.checkpoints.files import Location
from rankwise.checkpoints.state import TrainingState
from rankwise.clusters.base import LOOPBACK, Layout, Topology
from rankwise.collectives.by_name import Contribution, NamedReducer
from rankwise.collectives.check_in import check_in
from rankwise.collectives.rendezvous import Rendezvous, close_store, reserve
from rankwise.context import RankContext
from rankwise.data import positions
from rankwise.data.inspection import Memory, Source
from rankwise.data.order import Order
from rankwise.health import timings
from rankwise.health.diagnosis import Limits
from rankwise.health.hub import Hub
from rankwise.health.probe import Status
from rankwise.health.supervision import allow_open_files
from rankwise.health.wire import Wire
from rankwise.strategies import reports, routes
from rankwise.strategies.fsdp import routes as fsdp_routes
from rankwise.strategies.gradients import highest_on_any_rank
from rankwise.strategies.replica_check import ReplicaCheck, compare_structure

Call = Callable[[], object]
ROWS, PARAMETERS, REPORT_AFTER = 8192, 300, 10
TRIES = 5  # of what happens once, where a garbage collection or a slow core would hide the growth


def control(context: RankContext) -> Call:
    return context.control.exchange


def metrics(context: RankContext) -> Call:
    own = {f"metric {number}": Contribution(torch.tensor(float(context.rank))) for number in range(10)}
    reducer = NamedReducer(context.world)
    reducer.reduce(own)  # the first agrees on the names
    return partial(reducer.reduce, own)


def mean_over(context: RankContext) -> Call:
    own = reports.RankReport(context.rank % 7, False, True, True, False, True, True, False, -1, 0)
    return partial(reports.exchange, context.world, own)


def fsdp_unit(context: RankContext) -> Call:
    group = type("Unit", (SimpleNamespace,), {"__hash__": object.__hash__})(is_unsharded=False, pre_forward=int)
    fsdp_routes.Routes({group: "a block"}, context.world, always=True, one_node=False, keeps_units=False)
    return group.pre_forward


def zero_gather(context: RankContext) -> Call:
    return partial(routes.Routes(context.world, "").compare, "a gather of weight")


def used_parameters(context: RankContext) -> Call:
    return partial(highest_on_any_rank, context.world, [True] * PARAMETERS)


def error_check(context: RankContext) -> Call:
    def check() -> None:
        with reported("save", "model.ckpt", context.world):
            pass

    return check


def replica_check(context: RankContext) -> Call:
    module = nn.Linear(2, 2)
    for parameter in module.parameters():
        nn.init.ones_(parameter)
    optimizers = [torch.optim.SGD(module.parameters(), 0.1)]

    def check() -> None:
        compare_structure(context.world, module)
        ReplicaCheck(context.world).compare(TrainingState(module, optimizers), optimizers, 0, weights=True)

    return check


def sampler_order(context: RankContext, *, seeded: bool) -> Call:
    loader = DataLoader(range(ROWS), shuffle=True, generator=torch.Generator().manual_seed(context.rank * (not seeded)))
    return partial(Order(Source.of(loader), Memory(loader), context.world, resumable=False).take, ROWS)


def position(context: RankContext) -> Call:
    return partial(positions.gather, context, [{"index": context.rank}])


def timings_window(context: RankContext) -> Call:
    run = timings.Run(context)
    run.compare()  # the first also names the hosts
    return run.compare


EACH_STEP = {
    "stop flags": control,
    "ten metrics": metrics,
    "`mean_over`": mean_over,
    "the route before an FSDP unit": fsdp_unit,
    "the route before a ZeRO-3 gather": zero_gather,
    f"which of {PARAMETERS} parameters got a gradient": used_parameters,
}
NOW_AND_THEN = {
    "an error check": error_check,
    "the replica check": replica_check,
    f"an epoch's order of {ROWS:,} rows, seeded alike": partial(sampler_order, seeded=True),
    "the same, not seeded": partial(sampler_order, seeded=False),
}


def start_up(size: int) -> float:
    """Processor seconds in which all ranks find rank zero's real store, prove who they are, and check in."""
    first = reserve(Layout(topology=Topology(world_size=size, local_size=size), identity="a secret"))
    layouts = [replace(first.layout, topology=first.layout.topology.sibling(rank)) for rank in range(size)]
    everyone = [first, *map(Rendezvous, layouts[1:])]
    start = time.process_time()
    with ThreadPoolExecutor(size) as pool:
        list(pool.map(lambda each: check_in(each, "cpu", [], 300), everyone))
    seconds = time.process_time() - start
    for layout in reversed(layouts):
        close_store(layout)
    return seconds


def checkpoint_index(size: int) -> float:
    """Processor seconds in which rank zero joins the ranks' indices, of three tensors each, and publishes them."""
    layout = Layout(topology=Topology(world_size=size, local_size=size))
    with tempfile.TemporaryDirectory() as folder:
        draft = directory.DirectoryDraft(Location.of(f"{folder}/model.ckpt"), drafts.new_token(layout), layout)
        draft.begin()
        for rank in range(size):
            directory.write_part(draft.part(rank), {f"{rank}.{each}": torch.ones(1) for each in range(3)}, layout)
        start = time.process_time()
        draft.commit(size)
        return time.process_time() - start


class Heartbeats:
    """One thread's stand-ins for all ranks, which send the real hub what their probes would see."""

    def __init__(self, size: int) -> None:
        self.limits = Limits(timeout=1800, report_after=REPORT_AFTER, world_size=size)
        earlier = set(threading.enumerate())
        hub = Hub(socket.create_server((LOOPBACK, 0), backlog=size), self.limits, LOOPBACK)
        (thread,) = set(threading.enumerate()) - earlier
        self.hub_seconds = partial(time.clock_gettime, time.pthread_getcpuclockid(thread.ident))
        self.wires = [Wire(socket.create_connection((LOOPBACK, hub.port))) for _ in range(size)]
        for rank, wire in enumerate(self.wires):
            wire.send({"token": hub.token, "rank": rank, "world_size": size})

    def beat(self, status_of: Callable[[int, int], Status], until: Callable[[float], bool]) -> tuple[float, float]:
        """Returns the seconds that it took, and the share of a core that the hub used in them."""
        size, start, used, sent = len(self.wires), time.monotonic(), self.hub_seconds(), 0
        while not until(seconds := time.monotonic() - start):
            # Each rank's first look comes a whole interval late at worst, and they are spread over it.
            while sent < seconds / self.limits.interval * size:
                beats, rank = divmod(sent, size)
                record = asdict(status_of(rank, beats))
                if beats > 1:
                    del record["stack"]  # unchanged
                self.wires[rank].send({"status": record})
                sent += 1
            time.sleep(0.002)
        return seconds, (self.hub_seconds() - used) / seconds

    def close(self) -> None:
        self.wires[0].send({"bye": True})
        time.sleep(0.5)
        for wire in self.wires:
            wire.socket.close()


def watchdog(size: int) -> tuple[float, float, float]:
    """The hub's share of a core in a healthy job and in a stuck one, and the seconds until it names the rank."""
    ranks, stuck = Heartbeats(size), size // 3
    names = [f"group {each}" for each in range(2)] + [f"operation {each}" for each in range(14)]
    line = "/home/user/project/train.py:120 in training_step: loss = self.model(batch)"

    def healthy(rank: int, beats: int) -> Status:
        return Status(line=line, operation="gradient reduction", counts=dict.fromkeys(names, 1000 * beats + rank % 2))

    def stalled(rank: int, beats: int) -> Status:
        still, waits = beats * ranks.limits.interval, rank != stuck
        counts, stack = dict.fromkeys(names, 10**6 + waits), f"  {line}\n" * 60 * bool(beats)
        return Status(still=still, blocked=still * waits, operation="reduce", line=line, counts=counts, stack=stack)

    with redirect_stderr(io.StringIO()) as said:
        ranks.beat(healthy, lambda seconds: seconds > 0.5)
        _, at_rest = ranks.beat(healthy, lambda seconds: seconds > 4)
        named_after, when_stuck = ranks.beat(stalled, lambda seconds: "Still" in said.getvalue() or seconds > 60)
        ranks.close()
    if f"s for rank {stuck}:" not in said.getvalue():
        raise RuntimeError(f"The watchdog did not name rank {stuck} alone: {said.getvalue()[:300]}")
    return at_rest, when_stuck, named_after


def _shown(ranks: list[Cost], steps: int = 1) -> str:
    received, hops = (max(values) / steps for values in list(zip(*ranks, strict=True))[:2])
    return f"{received / 1e3:,.1f} kB, {hops:.0f} hops, {1e3 * median(each.seconds for each in ranks) / steps:.2f} ms"


def column(size: int) -> dict[str, str]:
    allow_open_files(size)
    found = {f"each step: {name}": _shown(costs(size, each)) for name, each in EACH_STEP.items()}
    found["each step: timings, at their most frequent"] = _shown(
        costs(size, timings_window), timings.window_steps(size)
    )
    found |= {name: _shown(costs(size, each)) for name, each in NOW_AND_THEN.items()}
    first, *others = min((costs(size, position) for _ in range(TRIES)), key=lambda ranks: ranks[0].seconds)
    found["a save's data position: rank zero"] = f"{first.received / 1e6:.1f} MB, {1e3 * first.seconds:.0f} ms"
    found["the same: each other rank"] = _shown(others)
    found["a sharded save's index, on rank zero"] = f"{1e3 * min(map(checkpoint_index, [size] * TRIES)):.0f} ms"
    found["rendezvous and check-in of all ranks"] = f"{1e3 * min(map(start_up, [size] * TRIES)):.0f} ms"
    at_rest, when_stuck, named_after = watchdog(size)
    found["rank zero's watchdog, of a core: healthy, stuck"] = f"{at_rest:.1%}, {when_stuck:.1%}"
    found[f"a stuck rank is named, with `report_after={REPORT_AFTER}`"] = f"{named_after:.1f} s"
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 256, 1024])
    sizes = parser.parse_args().ranks
    torch.set_num_threads(1)
    columns = [column(size) for size in sizes]
    rows = [["simulated", *(f"{size:,} ranks" for size in sizes)], ["---"] * (1 + len(sizes))]
    for row in rows + [[name, *(each[name] for each in columns)] for name in columns[0]]:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
