"""On one host, DDP averages large gradients where they lie, without its reducer."""

import copy

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import rankwise
from rankwise.strategies import DDP
from tests.flags import QUIET, SPAWNED
from tests.strategies.sharded_training import seeded

WIDTH = 401
ROWS = torch.randn(4, 2, 6, WIDTH, generator=torch.Generator().manual_seed(0)).double()  # steps, passes of a step, rows


class Wide(nn.Module):
    """Large weights that are tied, frozen, in another memory format, or used by the first rows alone."""

    def __init__(self):
        super().__init__()
        self.stem, self.frozen, self.head, self.adapter = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.head.weight = self.stem.weight
        self.frozen.requires_grad_(False)
        self.convolution = nn.Conv2d(WIDTH, WIDTH, (2, 1)).to(memory_format=torch.channels_last)
        self.left, self.right = (nn.Parameter(torch.randn(WIDTH * WIDTH) / WIDTH) for _ in range(2))
        self.gain, self.shift = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))
        self.mask = nn.Parameter(torch.randn(WIDTH, WIDTH))
        self.double()

    def forward(self, rows, is_first, accumulates):
        hidden = self.frozen(self.stem(rows).tanh())
        left, right = self.left.view(WIDTH, WIDTH), self.right.view(WIDTH, WIDTH)
        hidden = self.adapter(hidden) if is_first else hidden
        gain, shift = self.gain.view(1, WIDTH), self.shift.view(1, WIDTH)
        # Added views get their gradients in the same memory, which torch accumulates wrongly.
        if is_first and not accumulates:
            hidden = hidden @ (left + right) * (gain + shift)
        else:
            hidden = hidden @ left * gain + hidden.sin() @ right + shift
        if not accumulates:  # the gradient of sgn has no memory at all
            hidden = hidden + rows @ self.mask.sgn() / WIDTH
        image = torch.stack([hidden, rows], -1).unsqueeze(-1)
        return self.head(self.convolution(image).flatten(1)).square().mean()


def sgd(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.5, momentum=0.9)


def in_one_process(ranks, passes):
    model = seeded(Wide)
    optimizer = sgd(model)
    for step in ROWS:
        for batch in step[:passes]:
            losses = [model(rows, rank == 0, passes > 1) for rank, rows in enumerate(batch.chunk(ranks))]
            (sum(losses) / ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def train(strategy, passes):
    model, optimizer = strategy.setup(lambda: seeded(Wide), sgd)
    for step in ROWS:
        for index, batch in enumerate(step[:passes], 1):
            with strategy.accumulate(index < passes):
                rows = batch.chunk(strategy.world_size)[strategy.rank]
                strategy.backward(model(rows, strategy.rank == 0, passes > 1))
        gradient = model.stem.weight.grad
        is_in_a_bucket = gradient.untyped_storage().nbytes() > gradient.nbytes
        strategy.step(optimizer)
    return is_in_a_bucket, strategy.gather_objects(model.state_dict())


def launch(function, *args, devices=2, **options):
    return rankwise.connect(strategy=DDP(**options), devices=devices, **SPAWNED).launch(function, *args)


@pytest.mark.parametrize(("devices", "passes"), [(2, 1), (3, 2)])
def test_the_weights_are_those_of_one_process(devices, passes):
    is_in_a_bucket, states = launch(train, passes, devices=devices, find_unused_parameters=True)

    assert not is_in_a_bucket
    torch.testing.assert_close(states[0], in_one_process(devices, passes), atol=1e-12, rtol=0)
    torch.testing.assert_close(states, states[:1] * devices, atol=0, rtol=0)


def test_an_option_of_the_reducers_is_honoured():
    is_in_a_bucket, states = launch(train, 1, find_unused_parameters=True, bucket_cap_mb=25)

    assert is_in_a_bucket
    torch.testing.assert_close(states[0], in_one_process(2, 1), atol=1e-12, rtol=0)


def stack():
    return seeded(lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(2))).double())


def skip_a_layer(strategy, set_to_none):
    model, optimizer = strategy.setup(stack, sgd)
    strategy.backward(model(ROWS[0]).sum())
    optimizer.zero_grad(set_to_none)
    strategy.backward(model[0](ROWS[0]).sum())


@pytest.mark.parametrize("set_to_none", [True, False])
def test_unused_parameters_are_refused_as_on_a_gpu(set_to_none):
    with pytest.raises(rankwise.ConfigurationError, match=r"1\.weight, 1\.bias.*find_unused_parameters"):
        launch(skip_a_layer, set_to_none)


def differentiate_an_input(strategy):
    model, _ = strategy.setup(stack, sgd)
    rows = torch.zeros(WIDTH * WIDTH, dtype=torch.float64, requires_grad=True)
    added = rows.view(1, WIDTH, WIDTH) + model[0].weight.unsqueeze(0)
    strategy.backward((added * (1 + strategy.rank)).sum())
    return strategy.gather_objects((rows.grad.unique().item(), model[0].weight.grad.unique().item()))


def test_an_inputs_gradient_stays_the_ranks_own():
    assert launch(differentiate_an_input, find_unused_parameters=True) == [(1, 1.5), (2, 1.5)]


def counting_hook(sizes, bucket):
    sizes.append(bucket.buffer().numel())
    return allreduce_hook(None, bucket)


def register_a_hook_later(strategy, is_reentrant):
    model, _ = strategy.setup(stack, sgd)
    strategy.wrapper.register_comm_hook(sizes := [], counting_hook)
    hidden = model[0](ROWS[0])
    strategy.backward(checkpoint(model[1], hidden, use_reentrant=is_reentrant).sum())
    return sum(sizes)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_hook_that_is_registered_on_the_wrapper_gets_every_gradient(is_reentrant):
    assert launch(register_a_hook_later, is_reentrant) == 2 * (WIDTH + 1) * WIDTH


def copy_the_wrapper(strategy):
    model, _ = strategy.setup(stack, sgd)
    strategy.backward(model(ROWS[0]).sum())
    return copy.deepcopy(strategy.wrapper).module.state_dict()


def test_the_wrapper_can_be_copied_while_its_buckets_go_through_shared_memory():
    torch.testing.assert_close(launch(copy_the_wrapper, bucket_cap_mb=25), stack().state_dict())


class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = stack()

    def training_step(self, rows):
        loss = self.network(rows).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return sgd(self)


def test_a_trainer_that_accumulates_and_clips_equals_lightning_in_one_process():
    flags = QUIET | {"max_epochs": 1, "accumulate_grad_batches": 2, "gradient_clip_val": 0.05, "precision": "64-true"}
    trainers = pl.Trainer(accelerator="cpu", **flags), rankwise.Trainer(devices=2, **SPAWNED, **flags)
    tasks = Task(), Task()
    for trainer, task, size in zip(trainers, tasks, (6, 3), strict=True):
        trainer.fit(task, DataLoader(ROWS.flatten(0, 2), size))

    torch.testing.assert_close(*(each.state_dict() for each in tasks), atol=1e-12, rtol=0)
    torch.testing.assert_close(*(each.callback_metrics for each in trainers), atol=1e-12, rtol=0)
