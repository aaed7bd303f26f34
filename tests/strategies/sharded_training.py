"""A model for the engines that shard, and plain PyTorch to compare them with."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import nn

import rankwise
from rankwise.launchers.spawn import preload
from tests.flags import SPAWNED
from tests.health.jobs import free_port, in_processes

preload("torch.distributed.fsdp", "torch.distributed.tensor.experimental", "fairscale.optim", __name__)

SCALED_BY_64 = rankwise.Precision("16-mixed", autocast="float16", scale_loss=True, scaler_options={"init_scale": 64.0})
ROWS = 12


class Block(nn.Module):
    def __init__(self, width=7):
        super().__init__()
        self.up, self.down = nn.Linear(width, 5), nn.Linear(5, width)

    def forward(self, hidden):
        return hidden + self.down(torch.tanh(self.up(hidden)))


class Net(nn.Module):
    """Tied, frozen and scalar parameters, one with fewer rows than ranks, and sizes that 2, 3 and 4 do not divide."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.blocks[0].up.requires_grad_(False)
        self.gate = nn.Linear(7, 1)
        self.head = nn.Linear(7, 11)
        self.head.weight = self.embed.weight
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("scale", torch.linspace(0.5, 1.5, 7))

    def forward(self, tokens, labels):
        hidden = self.embed(tokens) * self.scale
        for block in self.blocks:
            hidden = block(hidden)
        logits = self.head(hidden * self.gate(hidden).sigmoid()) * self.temperature
        return nn.functional.cross_entropy(logits.float(), labels)


def seeded(make, seed=0):
    torch.manual_seed(seed)
    return make()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), 0.05, eps=1e-2, **options)


def own_rows(strategy, tensor):
    return tensor.chunk(strategy.world_size)[strategy.rank]


def batch(strategy, step):
    rows = torch.randint(11, (2, ROWS), generator=torch.Generator().manual_seed(step))
    return [own_rows(strategy, column) for column in rows]


def train(strategy, make_model=Net, make_optimizer=sgd, steps=3, **clipping):
    # Ranks draw different weights, and must all start from rank zero's.
    model, optimizer = strategy.setup(partial(seeded, make_model, strategy.rank), make_optimizer)
    for step in range(steps):
        strategy.backward(model(*batch(strategy, step)))
        strategy.step(optimizer, **clipping)
    return model, optimizer


def trained_weights(strategy, *args, **kwargs):
    return train(strategy, *args, **kwargs)[0].state_dict()


class OneProcess:
    """Plain PyTorch under the names that the tests' loops use."""

    rank, world_size = 0, 1

    def setup(self, make_model, make_optimizer):
        model = make_model()
        return model, make_optimizer(model)

    def accumulate(self):
        return nullcontext()

    def backward(self, loss):
        loss.backward()

    def step(self, optimizer, clip_norm=None):
        if clip_norm:
            nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], clip_norm)
        optimizer.step()
        optimizer.zero_grad()


def _on_each_rank(strategy, loop, args, kwargs):
    return strategy.gather_objects(loop(strategy, *args, **kwargs))


def on_ranks(strategy, loop, *args, devices=2, precision=None, **kwargs):
    """What ``loop`` returns on each rank."""
    job = rankwise.connect(strategy=strategy, devices=devices, precision=precision, **SPAWNED)
    return job.launch(_on_each_rank, loop, args, kwargs)


def on_two_nodes(run_node):
    """What ``run_node()`` returns on each of two nodes that were started by hand."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    results = in_processes([meeting | {"NODE_RANK": node} for node in "01"], run_node)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def assert_same(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def assert_as_in_one_process(strategy, loop, *args, devices=2, **kwargs):
    expected = loop(OneProcess(), *args, **kwargs)
    for found in on_ranks(strategy, loop, *args, devices=devices, **kwargs):
        assert_same(found, expected)
