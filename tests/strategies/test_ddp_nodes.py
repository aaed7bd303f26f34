"""CPU ranks on several nodes sum their gradients within each node before any cross the network."""

import os
import signal
import threading
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rankwise
from rankwise.collectives.shared_memory import SharedMemory
from rankwise.strategies import DDP
from tests.health.jobs import in_processes, like_torchrun
from tests.strategies.sharded_training import seeded

ROWS = torch.randn(4, 12, 5, generator=torch.Generator().manual_seed(0))
TOKENS = torch.arange(48).view(4, 12) % 7


class Mixed(nn.Module):
    """A sparse table, statistics over the whole batch, and an adapter that only the first three rows pass."""

    def __init__(self, sparse):
        super().__init__()
        self.table, self.stem, self.norm = nn.Embedding(7, 5, sparse=sparse), nn.Linear(5, 5), nn.BatchNorm1d(5)
        self.head, self.adapter = nn.Linear(5, 3), nn.Linear(5, 5)

    def forward(self, rows, tokens, adapts):
        rows = torch.cat([self.adapter(rows[:3]), rows[3:]]) if adapts else rows
        return self.head(self.norm(self.stem(rows + self.table(tokens)))).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def in_one_process():
    model = seeded(lambda: Mixed(sparse=False))
    optimizer = sgd(model)
    for rows, tokens in zip(ROWS, TOKENS, strict=True):
        model(rows, tokens, True).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def train(strategy):
    model, optimizer = strategy.setup(lambda: seeded(lambda: Mixed(sparse=True)), sgd)
    with patch.object(dist, "all_reduce", side_effect=dist.all_reduce) as reductions:
        for step in zip(ROWS, TOKENS, strict=True):
            rows, tokens = (each.chunk(strategy.world_size)[strategy.rank] for each in step)
            strategy.backward(model(rows, tokens, strategy.rank == 0))
            strategy.step(optimizer)
    sent = [call.args[0] for call in reductions.call_args_list if call.kwargs.get("async_op")]
    return model.state_dict(), sum(each.numel() for each in sent if not each.is_sparse)


def run(function):
    strategy = DDP(find_unused_parameters=True, bucket_cap_mb=1e-5, timeout=60)
    return rankwise.connect(strategy=strategy, accelerator="cpu", sync_batchnorm=True).launch(function)


def train_twice():
    run(train)
    state, sent = run(train)
    return state, sent, [each.name for each in threading.enumerate() if "gradients" in each.name]


def nodes_of(*sizes):
    nodes = {"GROUP_WORLD_SIZE": str(len(sizes))}
    places = [(node, local, size) for node, size in enumerate(sizes) for local in range(size)]
    return [
        variables | nodes | {"GROUP_RANK": str(node), "LOCAL_RANK": str(local), "LOCAL_WORLD_SIZE": str(size)}
        for variables, (node, local, size) in zip(like_torchrun(len(places)), places, strict=True)
    ]


@pytest.mark.parametrize("sizes", [(2, 2), (1, 3)])
def test_only_each_nodes_first_rank_sends_gradients(sizes):
    environments = nodes_of(*sizes)
    expected = in_one_process()
    dense = sum(each.numel() for each in Mixed(sparse=False).parameters()) - 7 * 5

    for variables, (state, sent, threads_left) in zip(
        environments, in_processes(environments, train_twice), strict=True
    ):
        torch.testing.assert_close(state, expected, atol=1e-6, rtol=0)
        assert sent == (len(ROWS) * dense if variables["LOCAL_RANK"] == "0" else 0)
        assert not threads_left


def train_static(strategy):
    model, optimizer = strategy.setup(lambda: seeded(lambda: Mixed(sparse=False)), sgd)
    for step in zip(ROWS, TOKENS, strict=True):
        rows, tokens = (each.chunk(strategy.world_size)[strategy.rank] for each in step)
        strategy.backward(model(rows, tokens, strategy.rank == 0))
        strategy.step(optimizer)
    return model.state_dict()


def run_static():
    flags = {"accelerator": "cpu", "sync_batchnorm": True, "timeout": 60}
    return rankwise.connect(strategy=DDP(static_graph=True), **flags).launch(train_static)


def test_a_static_graph_on_uneven_nodes_whose_number_is_not_given():
    environments = nodes_of(1, 2)
    for variables in environments:
        del variables["GROUP_WORLD_SIZE"]

    torch.testing.assert_close(in_processes(environments, run_static), [in_one_process()] * 3, atol=1e-6, rtol=0)


def train_where_one_node_cannot_share():
    opened = SharedMemory.open if int(os.environ["RANK"]) < 2 else lambda *_: None
    with patch.object(SharedMemory, "open", opened):
        return run(train)[0]


def test_all_nodes_use_gloo_if_one_cannot_share_memory():
    found = in_processes(nodes_of(2, 2), train_where_one_node_cannot_share)

    torch.testing.assert_close(found, [in_one_process()] * 4, atol=1e-6, rtol=0)


def die_in_backward(strategy):
    model, _ = strategy.setup(lambda: nn.Linear(5, 3), sgd)
    loss = model(ROWS[0]).sum()
    strategy.barrier()
    if strategy.rank == 3:
        loss.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    strategy.backward(loss)


def test_a_rank_that_dies_in_backward_is_named_on_both_nodes():
    *survivors, _ = in_processes(nodes_of(2, 2), run, die_in_backward)

    for error in survivors:
        assert isinstance(error, rankwise.RankFailedError), error
        assert "rank 3" in str(error), error
