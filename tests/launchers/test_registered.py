"""A launcher that is written against public names alone, and whose workers play two nodes."""

import io
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import rankwise
from rankwise.clusters import Layout, Topology
from rankwise.launchers import Rendezvous
from rankwise.registry import LAUNCHERS
from rankwise.strategies import Needs
from tests.tasks import Line

ROWS = torch.arange(24.0).reshape(12, 2) / 24
PLACES = [(0, 0, 2), (0, 1, 2), (1, 0, 1)]  # node, local rank and local size: the caller cannot know these


def dumps(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def loads(data):
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def serve(strategy, port):
    """A worker of the imagined cluster. Like Spark's, it serves one job after another."""
    before = dict(os.environ)
    with Client(("127.0.0.1", port), authkey=b"test") as link:
        while (topology := link.recv()) is not None:
            listener = socket.create_server(("127.0.0.1", 0)) if topology.rank == 0 else None
            link.send(listener and listener.getsockname())
            (address, job_port), work = link.recv()
            layout = Layout(topology=topology, address=address, port=job_port)
            try:
                link.send(dumps(loads(work)(Rendezvous(layout, listener))))
            except Exception as error:
                link.send(dumps(error))
    return dict(os.environ) == before and not dist.is_initialized()


class Pool(rankwise.Launcher):
    """Sends the work to workers that run already."""

    remote = True

    def __init__(self, links=(), found=None):
        self.links, self.found = links, found

    def devices_per_node(self):
        return self.found

    def launch(self, plan, work):
        for rank, (link, (node, local, size)) in enumerate(zip(self.links, PLACES, strict=True)):
            link.send(Topology(rank=rank, world_size=3, local_rank=local, local_size=size, node_rank=node, num_nodes=2))
        address, *_ = [link.recv() for link in self.links]
        for link in self.links:
            link.send((address, dumps(work)))
        results = [loads(link.recv()) for link in self.links]
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results[0]


@pytest.fixture
def register():
    yield lambda **presets: rankwise.register_launcher("pool", Pool, override=True, **presets)
    LAUNCHERS.unregister("pool")


def plain_loop(strategy):
    model, optimizer = strategy.setup(Line, Line.configure_optimizers)
    for batch in strategy.shard(DataLoader(ROWS, 2)):
        strategy.backward(model.training_step(batch))
        strategy.step(optimizer)
    return model.state_dict()["weight"], strategy.gather_objects((strategy.node_rank, strategy.local_rank))


def fail(strategy):
    strategy.barrier()
    raise ValueError("a bad row")


def test_remote_workers_train_as_one_process_does_and_are_left_as_they_were(register):
    alone = Line()
    optimizer = alone.configure_optimizers()
    for batch in ROWS.split(6):
        alone.training_step(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    flags = {"launcher": "pool", "accelerator": "cpu", "num_nodes": 2, "devices": 2, "timeout": 60}
    with Listener(("127.0.0.1", 0), backlog=3, authkey=b"test") as door, ThreadPoolExecutor() as threads:
        workers = [
            threads.submit(rankwise.connect(devices=1, launcher="spawn").launch, serve, door.address[1]) for _ in PLACES
        ]
        links = [door.accept() for _ in PLACES]
        try:
            register(links=links)
            weight, places = rankwise.connect(**flags).launch(plain_loop)
            with pytest.raises(ValueError, match="a bad row"):
                rankwise.connect(**flags).launch(fail)
            trainer = rankwise.Trainer(strategy="fsdp", max_epochs=1, barebones=True, **flags)
            trainer.fit(model := Line(), DataLoader(ROWS, 2))
        finally:
            for link in links:
                link.send(None)
    assert places == [place[:2] for place in PLACES]
    torch.testing.assert_close([weight, model.weight], [alone.weight] * 2)
    assert trainer.global_step == 2
    assert [worker.result() for worker in workers] == [True] * 3


def test_the_caller_of_a_remote_launcher_needs_no_gpu_and_no_address(register, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "4")
    register()
    flags = {"launcher": "Pool", "num_nodes": 2, "process_group_backend": "nccl"}
    plan = rankwise.Trainer(accelerator="gpu", devices=4, barebones=True, **flags).strategy.plan
    assert (plan.strategy, plan.accelerator, plan.launcher, plan.world_size) == ("ddp", "cuda", "pool", 8)
    register(found={"cuda": 8})
    assert rankwise.connect(**flags).plan.world_size == 16
    assert rankwise.connect(launcher="pool", devices=1).plan.strategy == "single_device"


class OnlySpawned(rankwise.Strategy):
    needs = Needs(launchers=("subprocess", "spawn", "fork"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"accelerator": "auto"}, "cannot tell which devices.*Pass accelerator="),
        ({"devices": [0, 1]}, r"devices=\[0, 1\] places the ranks"),
        ({"cluster": "slurm"}, "cluster='slurm' places the ranks"),
        ({"strategy": OnlySpawned()}, "launcher='pool' cannot start strategy='OnlySpawned'"),
        ({"launcher": "pol"}, "launcher='pol' is not a known name. Did you mean 'pool'"),
    ],
)
def test_what_a_remote_launcher_cannot_honour_is_refused(register, flags, message):
    register()
    with pytest.raises(rankwise.ConfigurationError, match=message):
        rankwise.connect(**{"launcher": "pool", "accelerator": "cpu", "devices": 2} | flags)
