"""A small transformer, what one process makes of it, and ranks that run many programs in one launch."""

import tempfile
import traceback
import warnings
from functools import cache

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel
from torch.utils.data import DataLoader

import rankwise
from tests.flags import QUIET, SPAWNED

# No mesh divides the vocabulary, the sequence or the rows that are evaluated.
VOCABULARY, WIDTH, LIMIT = 13, 8, 0.3
TOKENS = torch.randint(VOCABULARY, (16, 6), generator=torch.Generator().manual_seed(0))
EVALUATED = TOKENS[:7]
LAYERS = {
    **{f"blocks.*.{name}": ColwiseParallel() for name in ("attention.q", "attention.k", "attention.v", "mlp.0")},
    **{f"blocks.*.{name}": RowwiseParallel() for name in ("attention.out", "mlp.3")},
}
PLAN = LAYERS | {
    "embed": RowwiseParallel(input_layouts=Replicate()),
    "head": ColwiseParallel(output_layouts=Replicate()),
}
SPLIT_LOGITS = PLAN | {"head": ColwiseParallel(use_local_output=False)}


class Attention(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.head_dim = 4
        self.q, self.k, self.v = (nn.Linear(WIDTH, 4 * heads) for _ in range(3))
        self.out = nn.Linear(4 * heads, WIDTH)

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for each in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, heads, dropout):
        super().__init__()
        self.first, self.second, self.drop = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.attention = Attention(heads)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 10), nn.GELU(), nn.Dropout(dropout), nn.Linear(10, WIDTH))
        self.second.bias.requires_grad_(False)

    def forward(self, x):
        x = x + self.drop(self.attention(self.first(x)))
        return x + self.mlp(self.second(x))


class Transformer(nn.Module):
    def __init__(self, seed=0, heads=2, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.drop = nn.Embedding(VOCABULARY, WIDTH, padding_idx=0), nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(heads, dropout) for _ in range(2))
        self.norm, self.head, self.unused = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY), nn.Linear(3, 3)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.drop(self.embed(tokens))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def loss_of(model, tokens):
    """A mean over a number of tokens that differs from row to row, and that number."""
    labels = tokens[:, 1:].masked_fill(tokens[:, 1:] < 4, -100).flatten()
    logits = model(tokens[:, :-1]).flatten(0, 1)
    if not isinstance(logits, DTensor):
        return F.cross_entropy(logits, labels), (labels != -100).sum()
    with loss_parallel():
        return F.cross_entropy(logits, labels), (labels != -100).sum()


def adam(model, **options):
    """With this ``eps`` the scale of the gradients matters."""
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.05, eps=0.01, **options)


@cache
def alone(steps):
    """The model and the optimizer of one plain process, with eight rows a step."""
    optimizer = adam(model := Transformer())
    for step in range(steps):
        loss_of(model, TOKENS.chunk(2)[step % 2])[0].backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), LIMIT) > LIMIT
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4, check_device=False)


def one_epoch(strategy, model, optimizer):
    """Two steps, each of two micro-batches."""
    for index, tokens in enumerate(strategy.shard(DataLoader(TOKENS, 4 // strategy.data_replica[1]))):
        with strategy.accumulate(index % 2 == 0):
            loss, count = loss_of(model, tokens)
            strategy.backward(loss, mean_over=count)
        if index % 2:
            strategy.step(optimizer, clip_norm=LIMIT)
    return loss


class Task(pl.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.net, self.rows = Transformer(seed), torchmetrics.SumMetric()

    def training_step(self, tokens):
        loss, count = loss_of(self.net, tokens)
        self.log("training", loss, mean_over=count)
        return {"loss": loss, "mean_over": count}

    def test_step(self, tokens):
        loss, count = loss_of(self.net, tokens)
        self.log("loss", loss, mean_over=count)
        self.rows.update(len(tokens))
        self.log("rows", self.rows)

    def predict_step(self, tokens):
        return self.net(tokens)

    def configure_optimizers(self):
        return adam(self)


def trainer(strategy, devices, epochs=1, **flags):
    flags = {"accumulate_grad_batches": 2, "gradient_clip_val": LIMIT, "accelerator": "cpu", **QUIET, **flags}
    return rankwise.Trainer(strategy=strategy, devices=devices, max_epochs=epochs, **flags)


def assert_evaluates_as(fitted, task, expected):
    (tested,) = fitted.test(task, DataLoader(EVALUATED, 2), verbose=False)
    predicted = fitted.predict(task, DataLoader(EVALUATED, 2))
    with torch.no_grad():
        assert_close(tested, {"loss": loss_of(expected, EVALUATED)[0].item(), "rows": 7.0})
        assert_close(torch.cat(predicted), expected(EVALUATED))
    assert {type(each) for each in predicted} == {torch.Tensor}


class Ranks:
    """Calls each ``program(job, *arguments)`` on every rank. ``check`` raises its failure."""

    def __init__(self, devices, calls):
        job = rankwise.connect(devices=devices, **SPAWNED)
        with tempfile.TemporaryDirectory() as folder:
            self._failures = job.launch(_run_all, calls, folder)

    def check(self, name):
        if failure := self._failures[name]:
            raise AssertionError(failure)


class Job:
    def __init__(self, world, folder):
        self.size, self.rank, self.folder, self.gather = world.world_size, world.rank, folder, world.gather_objects

    def launch(self, strategy, function, **flags):
        return rankwise.connect(strategy=strategy, accelerator="cpu", devices=self.size, **flags).launch(function)


def _run_all(world, calls, folder):
    warnings.simplefilter("ignore")
    failures = {}
    for name, (program, *arguments) in calls.items():
        try:
            failure = program(Job(world, folder), *arguments)
        except Exception:
            failure = traceback.format_exc(-12)
        failures[name] = next(filter(None, world.gather_objects(failure)), None)
    return failures
